"""What only the model can say of a graph's places, since a graph has no names."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..compiler.planning import Planner, Roles
from ..torch_internals.graphs import dotted
from . import naming


def roles_of(planner: Planner, weights: Sequence[Tensor], model: nn.Module | None) -> Roles:
    names = {} if model is None else naming.tensor_names(model)
    skipped, outputs = set(), set()
    for index, place in enumerate(planner.places):
        globs = planner.config.for_device(place.device.type).skip
        if place.weight is not None:
            weight = weights[place.weight]
            aliases = names.get(id(weight)) or [dotted(planner.paths[place.weight])]
            if naming.is_skipped(place.kind, aliases, globs):
                skipped.add(index)
            if naming.is_output_layer(model, weight, aliases):
                outputs.add(index)
        elif "*" in globs:
            skipped.add(index)
    if model is not None and weights:
        naming.warn_of_unmatched(model, planner.config.for_device(weights[0].device.type).skip)
    return Roles(frozenset(skipped), frozenset(outputs))
