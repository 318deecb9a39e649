"""Better 4-bit values from sample inputs, found by GPTQ one block of layers at a time."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..config import Config
from ..formats import gptq, packing, rounding
from ..formats.format import Layout
from .calibrated import Calibration
from .calibrating_experts import calibrate_experts
from .linear_layers import LinearLayer
from .slots import joined, layouts_of, slots_of
from .watch import content_hash

_Targets = Mapping[nn.Module, tuple[LinearLayer | None, dict[str, Layout]]]
"""A module's linear layer, or None for an MoE's experts, and its layouts by parameter."""
_Found = dict[tuple[nn.Module, str], Calibration]
"""By a module and the name of its parameter."""


class _Call(NamedTuple):
    """A block's arguments. Without `args[0]`, it takes the result of the block before."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_chained: bool


def find_calibrations(model: nn.Module, batches: Iterable[Any], config: Config) -> _Found:
    """For the layers that `config` stores in 4 bits. The model must run as written."""
    slots, targets = slots_of(model), dict[nn.Module, Any]()
    for name, layout in layouts_of(model, slots, config).items():
        slot = slots[name]
        if gptq.supports(layout.format) and (slot.layer is None or slot.layer.multiplies_its_input):
            targets.setdefault(slot.module, (slot.layer, {}))[1][slot.attribute] = layout
    if not targets:
        raise ValueError("the model has no float linear layer that would be stored in 4 bits")
    with torch.no_grad(), _evaluating(model):
        blocks = [block for block in _blocks(model, targets) if targets.keys() & block.modules()]
        return _calibrate_blocks(_record_calls(model, blocks, batches), targets)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _blocks(module: nn.Module, layers: Container[nn.Module]) -> Iterator[nn.Module]:
    """The members of each list of layers, and any linear layer outside of one."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        for member in module:
            yield from _blocks(member, layers) if isinstance(member, nn.ModuleList) else [member]
    elif module in layers:
        yield module
    else:
        for child in module.children():
            yield from _blocks(child, layers)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def _record_calls(
    model: nn.Module, blocks: list[nn.Module], batches: Iterable[Any]
) -> dict[nn.Module, list[_Call]]:
    """In the order of the first calls. Only the inputs that no block gives are kept."""
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)
    last: tuple[nn.Module | None, Callable[[], Any], str] = None, lambda: None, ""

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        previous, result, content = last
        order, own = list(calls), calls[block]
        position = order.index(block) if block in order else len(order)
        is_chained = (
            position > 0
            and previous is order[position - 1]
            and len(calls[order[position - 1]]) == len(own) + 1
            and any(x is result() and content_hash(x) == content for x in args[:1] if x is not None)
        )
        first = [] if is_chained else [x.clone() if isinstance(x, Tensor) else x for x in args[:1]]
        own.append(_Call((*first, *args[1:]), kwargs, is_chained))

    def after(block: nn.Module, _: Any, result: Any) -> None:
        nonlocal last
        if isinstance(hidden := _first(result), Tensor):
            last = block, weakref.ref(hidden), content_hash(hidden)

    # A block that runs again must not add to a cache.
    settings = {"use_cache": False} if hasattr(model, "generation_config") else {}
    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after))
        for batch in tqdm(batches, "qcompile: reading batches"):
            if isinstance(batch, Mapping):
                model(**{**batch, **settings})
            else:
                model(*(batch if isinstance(batch, tuple | list) else [batch]), **settings)
    if not calls:
        raise ValueError("calibrate needs at least one batch that reaches a linear layer")
    return calls


def _calibrate_blocks(calls: Mapping[nn.Module, list[_Call]], targets: _Targets) -> _Found:
    """Carries each batch through both the float model and the model as it is quantized so far.

    Layers take turns even within a block, or two of them would make up for the same error.
    """
    found: _Found = {}
    exact: list[Any] = []
    disturbed: list[Any] = []
    for block, own in tqdm(calls.items(), "qcompile: calibrating blocks"):
        names = {layer: name for name, layer in block.named_modules() if layer in targets}
        rounded: dict[str, Tensor] = {}
        with _sharing_inputs(names) as stages:
            results = [_run(block, call, exact, i, {}) for i, call in enumerate(own)]
        runs = [(block, call, disturbed, i, rounded) for i, call in enumerate(own)]
        for layers in stages.values():
            for (layer, attribute), pair in _calibrate_stage(layers, targets, runs, exact).items():
                found[layer, attribute], rounded[joined(names[layer], attribute)] = pair
        disturbed = [_run(block, call, disturbed, i, rounded) for i, call in enumerate(own)]
        exact = results
    return found


def _calibrate_stage(
    modules: list[nn.Module], targets: _Targets, runs: list[Any], exact: list[Any]
) -> dict[tuple[nn.Module, str], tuple[Calibration, Tensor]]:
    """For modules that share an input. `runs` holds the arguments of `_run` for each batch."""
    found, moments = {}, None
    for module in modules:
        layer, layouts = targets[module]
        if layer is not None:
            moments = moments or _moments_of(module, runs, exact)
            if isinstance(moments.hessian, Tensor):
                found[module, "weight"] = _round(layer, layouts["weight"], moments)
        elif calls := list(filter(None, (_inputs_of(module, *run) for run in runs))):
            stacks = calibrate_experts(module, layouts, calls)
            found |= {(module, attribute): pair for attribute, pair in stacks.items()}
    return found


def _moments_of(layer: nn.Module, runs: list[Any], exact: list[Any]) -> gptq.Moments:
    moments = gptq.Moments()
    for block, call, disturbed, index, rounded in runs:
        for x in _inputs_of(layer, block, call, disturbed, index, rounded)[:1]:
            # An expert's rows are other tokens in the two models, and do not pair up.
            pairs = x.dim() > 2 or block is layer
            exact_x, *_ = (pairs and _inputs_of(layer, block, call, exact, index, {})) or [x]
            moments.add(x, exact_x if exact_x.shape == x.shape else x)
    return moments


@contextlib.contextmanager
def _sharing_inputs(layers: Iterable[nn.Module]) -> Iterator[dict[nn.Module, list[nn.Module]]]:
    """Gathers the layers that run, in order, each under the first that gets the same tensor."""
    stages: dict[nn.Module, list[nn.Module]] = {}
    last: tuple[Any, Any] = None, None

    def note(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal last
        if not any(layer in stage for stage in stages.values()):
            x = _first([*args, *kwargs.values()])
            last = last if last[0] is x else (x, layer)
            stages.setdefault(last[1], []).append(layer)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield stages


def _run(
    block: nn.Module, call: _Call, previous: list[Any], index: int, weights: dict[str, Tensor]
) -> Any:
    args = (previous[index], *call.args) if call.is_chained else call.args
    args = tuple(x.clone() if i == 0 and isinstance(x, Tensor) else x for i, x in enumerate(args))
    return _first(torch.func.functional_call(block, weights, args, call.kwargs))


class _Reached(Exception):
    """Ends a block's run at a layer, with that layer's arguments."""


def _inputs_of(layer: nn.Module, *run: Any) -> tuple[Any, ...]:
    """Empty if `_run` with these arguments does not call the layer."""

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(*args, *kwargs.values())

    with layer.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            _run(*run)
        except _Reached as reached:
            return reached.args
    return ()


def _round(layer: LinearLayer, layout: Layout, moments: gptq.Moments) -> tuple[Calibration, Tensor]:
    """Also returns the parameter as it will be served."""
    if not torch.as_tensor(moments.hessian).isfinite().all():
        raise ValueError(f"the batches give {layer.module} an input that is not finite")
    quantized = gptq.quantize(layer.matrix, moments, layout.format)
    served = layer.oriented(rounding.dequantize(quantized)).to(layer.weight.dtype)
    return Calibration(packing.pack(quantized), layout, content_hash(layer.weight.detach())), served
