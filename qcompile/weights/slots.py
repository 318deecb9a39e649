"""The parameters that a checkpoint can hold packed: of layers, embeddings and experts."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from torch import Tensor, nn

from ..config import Config
from ..formats.format import Layout
from .convolutions import as_matrix, from_matrix, rounded_convolutions
from .experts import stack_names
from .linear_layers import LinearLayer, linear_layers
from .module_formats import chosen_layouts, layout_for
from .owners import is_named_from_above, use_by_owners
from .tables import as_table


class Slot(NamedTuple):
    """A float parameter that is a matrix, or a stack of them."""

    kind: Literal["linear", "table", "stack", "convolution"]
    module: nn.Module
    attribute: str
    is_transposed: bool = False
    """Whether its matrices are stored as [in_features, out_features]."""
    is_replaceable: bool = True
    """Whether a packed layer computes the same."""
    is_read_by_owner: bool = False
    """Whether the code of a module above it has a path that reads it directly."""
    layer: LinearLayer | None = None

    @property
    def parameter(self) -> nn.Parameter:
        return self.module.get_parameter(self.attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        """Ends in out_features and in_features."""
        return tuple(self.oriented(self.parameter).shape)

    def oriented(self, tensor: Tensor) -> Tensor:
        """From the way the parameter is stored to `shape`."""
        if self.kind == "convolution":
            return as_matrix(tensor)
        return tensor.mT if self.is_transposed else tensor

    def as_stored(self, tensor: Tensor) -> Tensor:
        """The inverse of `oriented`."""
        if self.kind == "convolution":
            return from_matrix(tensor, self.parameter.shape)
        return self.oriented(tensor)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """By the parameter's name. A tied one is there under each of its names."""
    slots = {}
    for path, layer in linear_layers(model).items():
        is_read = layer.is_read_by_owner
        is_replaceable = layer.is_plain and not (is_read and layer.is_transposed)
        slots[joined(path, "weight")] = Slot(
            "linear", layer.module, "weight", layer.is_transposed, is_replaceable, is_read, layer
        )
    for path, module in rounded_convolutions(model).items():
        slots[joined(path, "weight")] = Slot("convolution", module, "weight", is_replaceable=False)
    for path, module in model.named_modules(remove_duplicate=False):
        if as_table(module) is not None:
            use = use_by_owners(model, path)
            # Nothing can stand in for a table that is only ever read directly.
            is_replaceable = use.calls or not use.reads_weight
            slot = Slot("table", module, "weight", False, is_replaceable, use.reads_weight)
            slots[joined(path, "weight")] = slot
        for attribute in stack_names(module):
            if isinstance(getattr(module, attribute), nn.Parameter):
                name = joined(path, attribute)
                is_read = is_named_from_above(model, name)
                slots[name] = Slot(
                    "stack", module, attribute, bool(module.is_transposed), not is_read
                )
    return slots


def layouts_of(model: nn.Module, slots: Mapping[str, Slot], config: Config) -> dict[str, Layout]:
    """By the parameter's name, for those that compiling would quantize."""
    layers = {name.rpartition(".")[0]: slot.layer for name, slot in slots.items() if slot.layer}
    layouts = {
        joined(path, "weight"): x for path, x in chosen_layouts(model, layers, config).items()
    }
    for name, slot in slots.items():
        if slot.kind == "stack" and (
            layout := layout_for(model, slot.oriented(slot.parameter)[0], [name], config)
        ):
            layouts[name] = layout
        if slot.kind == "convolution" and (
            layout := layout_for(model, slot.oriented(slot.parameter), [name], config, groups=1)
        ):
            layouts[name] = layout
    return layouts


def joined(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute
