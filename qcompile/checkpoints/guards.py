"""Keeps transformers and peft from taking a packed weight's bytes for a float matrix.

Any model may come to hold a packed layer, as a copy or a parent does, and none is told of it. So
once such a layer exists, a few methods of `PreTrainedModel` look for one first. A model without one
gets transformers' own method.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from ..weights.layers import QuantizedLinear, is_packed
from .adapters import on_new_submodule
from .saving import save_packed
from .transformers_internals import saves_only_adapters
from .unpacking import float_layer, put_layer, unpack_layer


def guard(model: nn.Module) -> None:
    for layer in filter(is_packed, model.modules()):
        vars(layer)["qcompile_guards"] = _installed()


class _Guards:
    """Packed layers refer to it, so that a process that unpickles one has the guards too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _installed, ()


@functools.cache
def _installed() -> _Guards:
    _divert("save_pretrained", _save_pretrained)
    _divert("resize_token_embeddings", _resize_token_embeddings)
    _divert("tie_weights", _tie_weights)
    # transformers refuses these for a quantized model, but packed layers follow a cast.
    _divert("half", lambda model, *_: nn.Module.half(model))
    _divert("float", lambda model, *_: nn.Module.float(model))
    register_module_module_registration_hook(on_new_submodule)  # type: ignore[arg-type]
    return _Guards()


def _divert(name: str, for_packed: Callable[..., Any]) -> None:
    """`for_packed` gets the model, a way to make the original call, and its arguments by name."""
    original = getattr(PreTrainedModel, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(original, self, *args, **kwargs)
        if not any(map(is_packed, self.modules())):
            return proceed()
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        return for_packed(self, proceed, given)

    setattr(PreTrainedModel, name, method)


def _save_pretrained(model: Any, proceed: Callable[[], Any], given: dict[str, Any]) -> Any:
    if saves_only_adapters(model):
        return proceed()
    refused = [
        name for name in ("variant", "push_to_hub", "distributed_checkpoint") if given.get(name)
    ]
    if given.get("state_dict") is not None and not _is_state_of(model, given["state_dict"]):
        refused.append("a state_dict other than its own")
    if refused:
        raise ValueError(
            "a model with quantized layers is written by qcompile.save, so its save_pretrained "
            f"cannot take {' or '.join(refused)}"
        )
    if given.get("is_main_process", True):
        save_packed(model, given["save_directory"], given.get("max_shard_size"))
    return None


def _is_state_of(model: nn.Module, state: dict[str, Any]) -> bool:
    own = model.state_dict()
    return own.keys() == state.keys() and all(
        torch.equal(tensor, state[name].to(tensor.device)) for name, tensor in own.items()
    )


def _resize_token_embeddings(model: Any, proceed: Callable[[], Any], given: dict[str, Any]) -> Any:
    """New rows are there to be trained, so the tables become float ones."""
    if given.get("new_num_tokens") is not None or given.get("pad_to_multiple_of") is not None:
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            for part in () if table is None else list(table.modules()):
                unpack_layer(model, part)
    return proceed()


def _tie_weights(model: Any, proceed: Callable[[], Any], _: dict[str, Any]) -> Any:
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        # Another layer cannot be told how to read a packed weight.
        is_tied = model.get_parameter_or_buffer(target) is model.get_parameter_or_buffer(source)
        if not is_tied and source.endswith(".weight"):
            unpack_layer(model, model.get_submodule(source.removesuffix(".weight")))
    result = proceed()
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, QuantizedLinear) and layer.weight.is_floating_point():
            put_layer(model, path, float_layer(layer, layer.get_parameter("weight")))
        elif isinstance(layer, QuantizedLinear) and layer.bias is not None:
            # Tying pads a bias to the rows of its weight, and a packed one has spare rows.
            layer.bias.data = layer.bias.data[: layer.out_features]
    return result
