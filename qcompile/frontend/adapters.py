"""Lets all of peft's LoRA adapters of one shape share their graphs.

A layer looks its weights up by the adapter's name, on which a graph would depend. So each layer
gets a twin, whose active adapters are named by their position, and which is traced in its place.
The twin runs peft's own code on the same weights.
"""

import sys
from typing import Any

import torch
from torch import nn

from ..torch_internals.modules import CHILDREN, HOOKS, PARAMETERS
from .stand_in import stand_in_of, state_as_written
from .unchanged import Unchanged

_TWIN = "_qcompile_twin"
_LAYERS = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.layer", "Embedding"),
    ("peft.utils.other", "ModulesToSaveWrapper"),
}
"""Unless an adapter is merged or is a variant such as DoRA, their `forward` changes nothing."""
_ACTIVE = "_active_adapter"


def is_adapted(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _LAYERS and _ACTIVE in vars(module)


def is_in_adapter(path: str) -> bool:
    """Whether a module or a weight is one of LoRA's own, which stay in float."""
    return "lora_" in path


def is_peft_wrapper(module: nn.Module) -> bool:
    """Its `forward` reads the active adapter's settings by name, and calls the real model."""
    peft: Any = sys.modules.get("peft")
    return isinstance(module, getattr(peft, "PeftModel", ()))


def way_to_twin(module: nn.Module) -> tuple[str, ...]:
    twin = vars(module).get(_TWIN)
    return () if twin is None or twin.layer is None else (_TWIN, "layer")


def update_twin(layer: nn.Module) -> Unchanged:
    """The twin is right for as long as the result is true."""
    twin: _Twin | None = vars(layer).setdefault(_TWIN, None)
    if twin is None or not twin.is_of(layer):
        twin = vars(layer)[_TWIN] = _Twin(layer)
    return twin.unchanged


def remove_twin(module: nn.Module) -> None:
    vars(module).pop(_TWIN, None)


class _Twin:
    def __init__(self, layer: Any) -> None:
        self._state = state = vars(layer)
        self.unchanged = Unchanged()
        self.unchanged.note_type(layer)
        self.unchanged.note_dict(state, but_for=_TWIN)
        self._note(state.values())
        self._places = {name: str(place) for place, name in enumerate(layer.active_adapters)}
        self.layer = self._renamed_layer(layer) if self._can_stand_for(layer) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer gets its own."""
        return getattr, (None, _TWIN, None)

    def is_of(self, layer: nn.Module) -> bool:
        return self._state is vars(layer) and bool(self.unchanged)

    def _note(self, values: Any) -> None:
        for value in list(values):
            if isinstance(value, list):
                self.unchanged.note_list(value)
            elif isinstance(value, dict) and not any(value is self._state[x] for x in HOOKS):
                self.unchanged.note_dict(value)

    def _can_stand_for(self, layer: Any) -> bool:
        state = self._state
        has_variant = not self._places.keys().isdisjoint(state.get("lora_variant", ()))
        is_patched = any(
            callable(value) and hasattr(type(layer), name)
            for name, value in state_as_written(layer).items()
        )
        return not (has_variant or is_patched or state.get("merged_adapters"))

    def _renamed_layer(self, layer: Any) -> nn.Module:
        by_name = {*layer.adapter_layer_names, *layer.other_param_names, "_adapters"}
        by_name |= {"lora_variant"}
        twin = object.__new__(type(layer))
        state = vars(twin)
        state.update(state_as_written(layer))
        del state[_TWIN]
        state[CHILDREN] = dict(state[CHILDREN])
        for table in (state, state[CHILDREN]):
            table.update({name: self._renamed(table[name]) for name in by_name & table.keys()})
        state[_ACTIVE] = [self._places[name] for name in layer.active_adapters]
        if "scaling" in state:
            state["scaling"] = _as_tensors(state["scaling"], state[CHILDREN])
        return twin  # type: ignore[no-any-return]

    def _renamed(self, table: Any) -> Any:
        if isinstance(table, set):
            return {place for name, place in self._places.items() if name in table}
        if isinstance(table, nn.Module):
            self.unchanged.note_dict(vars(table)[CHILDREN])
            self.unchanged.note_dict(vars(table)[PARAMETERS])
            # Only the layer calls these. A graph would depend on each one's stand-in.
            for stand_in in filter(None, map(stand_in_of, table.modules())):
                stand_in.remove()
        found = {place: table[name] for name, place in self._places.items() if name in table}
        return type(table)({place: self._unless_idle(value) for place, value in found.items()})

    def _unless_idle(self, value: Any) -> Any:
        """Adapters that were trained with different dropouts differ in nothing at inference."""
        if type(value) is not nn.Dropout:
            return value
        self.unchanged.note_dict(vars(value))
        for table in HOOKS:
            self.unchanged.note_keys(vars(value)[table])
        is_hooked = any(vars(value)[table] for table in HOOKS)
        return value if value.training or is_hooked or "forward" in vars(value) else nn.Identity()


def _as_tensors(scalings: dict[str, Any], children: dict[str, Any]) -> dict[str, Any]:
    """A graph would depend on the value of a number. It takes a tensor as an input."""
    weights = [x for name in ("lora_A", "lora_embedding_A") for x in children[name].parameters()]
    if not weights or any(x.dtype is torch.float64 or not x.is_cpu for x in weights):
        return scalings
    with torch.inference_mode(False):
        return {
            place: torch.tensor(scale, dtype=torch.float32, device="cpu")
            if isinstance(scale, int | float)
            else scale
            for place, scale in scalings.items()
        }
