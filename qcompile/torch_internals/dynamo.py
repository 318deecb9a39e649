"""Dynamo's wrappers, frames and guards."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule


@functools.cache
def let_dynamo_trace_encoder_layers() -> torch.library.Library:
    """Older releases cannot give this operator's shape, and leave the whole model to eager."""
    library, name = torch.library.Library("aten", "IMPL"), "_transformer_encoder_layer_fwd"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
        library.impl(name, lambda x, *_, **__: x.new_empty(x.shape), "Meta")
    return library


def unwrap(model: Any) -> Any:
    """The module behind what `torch.compile` returned for it or for one of its methods."""
    while not isinstance(model, nn.Module) or "_orig_mod" in model._modules:
        links = ("_orig_mod", "_torchdynamo_orig_callable", "__self__", "__wrapped__")
        inner = next((getattr(model, link) for link in links if hasattr(model, link)), None)
        if inner is None or inner is model:
            break
        model = inner
    return model


def is_torch_compiled(model: Any) -> bool:
    methods = model, getattr(model, "forward", None), getattr(model, "_compiled_call_impl", None)
    return any(hasattr(method, "_torchdynamo_orig_callable") for method in methods)


def running_module() -> nn.Module | None:
    """The module that the outermost `torch.compile` on this thread's stack was applied to."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper":
            found = unwrap(frame.f_locals.get("fn"))
        frame = frame.f_back
    return found if isinstance(found, nn.Module) else None


def is_tracing() -> bool:
    """Unlike `torch.compiler.is_compiling`, this is false while only another thread traces."""
    return (
        torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None
    )


def reset_with_dynamo(backend: Any) -> None:
    """Dynamo forgets a backend at each reset, though the wrappers made before still call it."""
    torch._dynamo.eval_frame.cached_backends[id(backend)] = backend


def hooks_ever_added() -> int:
    return torch.utils.hooks.RemovableHandle.next_id


def forward_hooks(model: nn.Module) -> tuple[int, ...]:
    """The ids of the hooks that a graph of this model's forward would have traced."""
    inner = [module for module in model.modules() if module is not model]
    tables = [table for m in inner for table in (m._forward_hooks, m._forward_pre_hooks)]
    tables += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    return tuple(key for table in tables for key in table)


@contextlib.contextmanager
def _tracing_for_any_shape(graph_limit: int) -> Iterator[None]:
    import torch._dynamo
    import torch.fx.experimental._config as shape_config

    settings = {
        "specialize_float": True,
        "recompile_limit": graph_limit,
        "accumulated_recompile_limit": sys.maxsize,
    }
    # Otherwise any side effect in a checkpoint leaves all of it to eager. Older releases lack it.
    if hasattr(torch._dynamo.config, name := "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        settings[name] = True
    # Sizes that happen to be equal in the first call must not be assumed equal in the next.
    with (
        torch._dynamo.config.patch(settings),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def compile_with_gate(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    gate: Callable[[Any, Callable[[], bool]], None],
    graph_limit: int,
    dynamic: bool,
) -> Callable[..., Any]:
    """`torch.compile`, calling `gate` only when no graph fits a frame.

    The gate gets the frame and a function that compiles it, and says whether that worked.
    """
    import torch._dynamo

    context: Any = torch._dynamo.optimize(backend, dynamic=dynamic)
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE=1
        return function
    convert = context.callback

    def on_miss(frame: Any, *args: Any) -> Any:
        results = []

        def compile_frame() -> bool:
            with _tracing_for_any_shape(graph_limit):
                results.append(convert(frame, *args))
            return results[0].guarded_code is not None

        gate(frame, compile_frame)
        return results[0]

    on_miss._torchdynamo_orig_backend = on_miss._torchdynamo_orig_callable = convert  # type: ignore[attr-defined]
    context.callback = on_miss
    compiled: Callable[..., Any] = context(function)
    return compiled


def is_whole(graph: GraphModule) -> bool:
    """Whether tracing reached the end of the frame, with no graph break."""
    return not getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", True)


def fitting_graph(code: CodeType, arguments: dict[str, Any]) -> Any:
    """The guards of the graph that Dynamo would run for these arguments, if there is one."""
    if torch._dynamo.eval_frame._stance.stance != "default":
        return None
    guards = (e.guard_manager for e in torch._dynamo.eval_frame._debug_get_cache_entry_list(code))
    return next((guard for guard in guards if guard.check(arguments)), None)


class Shortcut(NamedTuple):
    fits: Callable[[dict[str, Any]], bool]
    run: Callable[..., Any]


def shortcut(graph: Any, function: FunctionType, trusted: str) -> Shortcut | None:
    """Calls a `fitting_graph` of a function, without the guards on globals or on one argument.

    The guards on the other arguments, on shapes and on torch's modes remain.
    """
    code = graph.cache_entry.code
    if any(name.startswith("__resume_at") for name in code.co_names):
        return None
    guards = graph.root.clone_manager(
        lambda part: not part.get_source().startswith((f"L['{trusted}']", "G"))
    )
    return Shortcut(guards.check, FunctionType(code, function.__globals__))
