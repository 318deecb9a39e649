"""Every use of torch's private interfaces. tests/test_torch_internals.py pins their behaviour.

Dynamo is imported inside the functions, which keeps `import qcompile` fast.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.fx import GraphModule, Node


def _address_by_storage(tensor: Tensor) -> int:
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return int(start + tensor.storage_offset() * tensor.element_size())


address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_by_storage)
"""Like `data_ptr`, which would count as a write."""

is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether nothing has asked for write access to a tensor's storage since `mark`."""


def mark(tensor: Tensor) -> bool:
    """Makes the storage copy-on-write, if it can be. With no clone left, no write copies."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def move_to_own_memory(tensor: Tensor) -> None:
    """Gives the storage ordinary memory with the same bytes. Its tensors still alias."""
    storage = tensor.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_"):
        owned = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).clone()
        storage._swap_data_ptr_(owned.untyped_storage())
    else:
        tensor.data = tensor.data.clone()


def unmark(storage: UntypedStorage) -> None:
    storage.data_ptr()


def has_forward_gradients() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def will_be_recomputed() -> bool:
    """Whether this is the first pass of reentrant checkpointing.

    That pass runs without gradients, inside an `autograd.Function`, which turns forward mode off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. Unlike `to_local`, it is the same object each time."""
    return getattr(tensor, "_local_tensor", tensor)


def open_sizes_allowed() -> Any:
    """Without this, some operators of older releases reject a fake tensor of dynamic shape."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def sizes_of_one_stay_open() -> Any:
    """Tracing would otherwise take an example's size of 1 to be fixed."""
    import torch.fx.experimental._config as shape_config

    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def input_path(node: Node) -> str:
    """How Dynamo reaches an input, such as `L['self']._modules['fc']._parameters['weight']`."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return str(name() if callable(name) else name)


def is_model_tensor(path: str) -> bool:
    return re.search(r"\._(parameters|buffers)\['[^']*'\]$", path) is not None


def dotted(path: str) -> str:
    """An `input_path` in the style of `named_parameters`."""
    parts = re.findall(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", path)
    return ".".join(parts or re.findall(r"\w+", path)[-1:])


def pin_number(symbol: Any) -> float:
    """A symbolic number's present value, on which the graph is then guarded."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(symbol)


def checkpointed_body(graph: GraphModule, node: Node) -> GraphModule | None:
    """The subgraph, if a node is Dynamo's stand-in for `torch.utils.checkpoint`."""
    if getattr(node.target, "__name__", None) != "tag_activation_checkpoint":
        return None
    body: GraphModule = getattr(graph, node.all_input_nodes[0].target)  # type: ignore[arg-type]
    return body


@functools.cache
def let_dynamo_trace_encoder_layers() -> torch.library.Library:
    """Older releases cannot give this operator's shape, and leave the whole model to eager."""
    library, name = torch.library.Library("aten", "IMPL"), "_transformer_encoder_layer_fwd"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
        library.impl(name, lambda x, *_, **__: x.new_empty(x.shape), "Meta")
    return library


def is_usage_log(node: Node) -> bool:
    return node.target is torch._C._log_api_usage_once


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
