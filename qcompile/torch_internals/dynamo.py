"""Dynamo's wrappers, frames and guards."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import nn
from torch.fx import GraphModule, _symbolic_trace

_frames: Any = torch._C._dynamo.eval_frame
_Action, _Strategy = _frames._FrameAction, _frames._FrameExecStrategy
_Predicate = TypeVar("_Predicate", bound=Callable[..., bool])
_Function = TypeVar("_Function", bound=Callable[..., Any])

ON_EXAMPLES: set[CodeType] = set()
ALIKE_FOR_EACH_LAYER: set[CodeType] = set()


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


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_module() -> nn.Module | None:
    """The module that the outermost `torch.compile` on this thread's stack was applied to."""
    found = None
    for frame in _stack():
        if frame.f_code.co_name == "compile_wrapper":
            found = unwrap(frame.f_locals.get("fn"))
    return found if isinstance(found, nn.Module) else None


def is_tracing() -> bool:
    """Unlike `torch.compiler.is_compiling`, this is false while only another thread traces."""
    return (
        torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None
    )


def is_compiling() -> bool:
    """Whether this thread is within Dynamo, which goes on to make guards after it has traced."""
    return torch._guards.CompileContext.try_get() is not None


def on_examples(function: _Predicate) -> _Predicate:
    """Marks a function of nothing but tensors' layouts and plain values, which need not be traced.

    Called on a trace's example values, it adds the same guards in a tenth of the time.
    """
    ON_EXAMPLES.add(function.__code__)
    return function


def alike_for_each_layer(function: _Function) -> _Function:
    """Marks a function that is traced for one layer of a cache, and copied for the others.

    It takes that layer, and then tensors and plain values, all by position. It only calls
    operators, which get the layer as their argument `layer`, and whose results' layouts do not
    depend on it.
    """
    ALIKE_FOR_EACH_LAYER.add(function.__code__)
    return function


def reset_with_dynamo(backend: Any) -> None:
    """Dynamo forgets a backend at each reset, though the wrappers made before still call it."""
    torch._dynamo.eval_frame.cached_backends[id(backend)] = backend


def forward_hooks(model: nn.Module) -> tuple[int, ...]:
    """The ids of the hooks that a graph of this model's forward would have traced."""
    inner = [module for module in model.modules() if module is not model]
    tables = [table for m in inner for table in (m._forward_hooks, m._forward_pre_hooks)]
    tables += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    return tuple(key for table in tables for key in table)


_is_fx_tracing: Callable[[], bool] = getattr(
    _symbolic_trace,
    "is_fx_symbolic_tracing",
    lambda: _symbolic_trace.is_fx_tracing() and not torch.compiler.is_compiling(),
)


def attribute_reader() -> str:
    """The method with which Dynamo's variables look up an attribute."""
    is_older = hasattr(torch._dynamo.variables.VariableTracker, "var_getattr")
    return "var_getattr" if is_older else "tp_getattro_impl"


def other_tracer() -> str | None:
    """What watches or transforms this thread's operators, and so must see the model's own."""
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode, such as a FLOP counter"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform, such as vmap"
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if _is_fx_tracing():
        return "torch.fx"
    return None


def stance() -> str:
    """What `torch.compiler.set_stance` has set."""
    return str(torch._dynamo.eval_frame._stance.stance)


def never_start_at(function: Callable[..., Any], nor_below: bool) -> None:
    """Dynamo may inline the function, but starts no graph there, `nor_below` in what it calls."""
    below = _Action.SKIP if nor_below else _Action.DEFAULT
    _frames.set_code_exec_strategy(function.__code__, _Strategy(_Action.SKIP, below))


def is_torchs_own(module: nn.Module) -> bool:
    """Dynamo traces such a module's `forward` only as a part of its caller."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and bool(torch._dynamo.trace_rules.check(code))


@contextlib.contextmanager
def _tracing_for_any_shape(graph_limit: int, dynamic: bool) -> Iterator[None]:
    import torch._dynamo
    import torch.fx.experimental._config as shape_config

    settings = {
        "assume_static_by_default": not dynamic,
        "automatic_dynamic_shapes": dynamic,
        "specialize_float": True,
        "recompile_limit": graph_limit,
        "accumulated_recompile_limit": sys.maxsize,
        # By default Dynamo sees neither a new hook nor a weight that changed its type in place.
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "record_runtime_overhead": False,
    }
    newer_settings = {
        # Otherwise any side effect in a checkpoint leaves all of it to eager.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        # As part of the tree, these guards can go into a snapshot.
        "use_lamba_guard_for_object_aliasing": False,
    }
    settings |= {k: v for k, v in newer_settings.items() if hasattr(torch._dynamo.config, k)}
    # Sizes that happen to be equal in the first call must not be assumed equal in the next.
    with (
        # Older releases share settings among threads, and patches that overlap would outlast both.
        torch._dynamo.convert_frame.compile_lock,
        torch._dynamo.config.patch(settings),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        _tracing_each_nested_region(),
    ):
        yield


def _tracing_each_nested_region() -> contextlib.AbstractContextManager[object]:
    """Dynamo fails to reuse a `nested_compile_region` once one of its open sizes has been fixed."""
    regions = sys.modules.get("torch._dynamo.variables.invoke_subgraph")
    if not hasattr(regions, "has_reuse_entries"):
        return contextlib.nullcontext()
    return mock.patch.object(regions, "has_reuse_entries", return_value=False)


class Outcome(NamedTuple):
    """Of compiling a frame."""

    code: CodeType | None
    """What runs in the frame's place while `guards` pass. None if the frame runs as written."""
    guards: Any
    is_over_limit: bool


def _outcome(result: Any) -> Outcome:
    if (guarded := result.guarded_code) is None:
        return Outcome(None, None, result.frame_exec_strategy.cur_action == _Action.RUN_ONLY)
    return Outcome(guarded.code, guarded.guard_manager, False)


def can_trace_less() -> bool:
    """Whether the insides of Dynamo are those that `tracing.thrift` was tested with."""
    return (2, 13) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)


def tracing_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def _skip_once() -> Any:
    """Under another tracer, Dynamo would give up on the frame's code for good."""
    strategy = _Strategy(_Action.SKIP, _Action.SKIP)
    return torch._dynamo.types.ConvertFrameReturn(strategy, apply_to_code=False)


CompileFrame = Callable[..., Outcome]
"""May be given a context to trace in."""


def compile_with_gate(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    gate: Callable[[Any, CompileFrame], None],
    on_guards: Callable[[list[Any]], None],
    graph_limit: int,
    dynamic: bool,
) -> Callable[..., Any]:
    """`torch.compile`, calling `gate` only when no graph fits a frame.

    The gate gets the frame and a function that compiles it, whose last outcome counts. If it does
    not call that, the frame runs as Python this time.
    """
    import torch._dynamo

    context: Any = torch._dynamo.optimize(backend, guard_export_fn=on_guards)
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE=1
        return function
    convert = context.callback

    def on_miss(frame: Any, *args: Any) -> Any:
        if other_tracer() is not None:
            return _skip_once()
        results = []

        def compile_frame(context: Any = None) -> Outcome:
            with _tracing_for_any_shape(graph_limit, dynamic), context or contextlib.nullcontext():
                results.append(convert(frame, *args))
            return _outcome(results[-1])

        gate(frame, compile_frame)
        return results[-1] if results else _skip_once()

    on_miss._torchdynamo_orig_backend = on_miss._torchdynamo_orig_callable = convert  # type: ignore[attr-defined]
    context.callback = on_miss
    compiled: Callable[..., Any] = context(function)
    return compiled


def compile_nested(
    function: Callable[..., Any], backend: str, mode: str | None, dynamic: bool
) -> Callable[..., Any]:
    """Traces a rewritten graph again, for torch's backend of that name to compile and guard."""
    import torch._dynamo

    def compile_graph(module: Any, inputs: Any) -> Any:
        compiler: Any = torch._dynamo.lookup_backend(backend)
        if backend == "inductor":
            compiler = torch._TorchCompileInductorWrapper(mode, None, dynamic)
        return compiler(module, inputs)

    def gate(_: Any, compile_frame: CompileFrame) -> None:
        compile_frame()

    return compile_with_gate(function, compile_graph, gate, lambda _: None, sys.maxsize, dynamic)


def supervise_running_compile(on_limit: Callable[[], None]) -> None:
    """Makes the `torch.compile` that is calling a backend now outlive a call under another tracer.

    Dynamo asks a backend nothing before it gives up on a frame, so this changes the one object
    that it does ask. `on_limit` is called when a frame has used up its graphs.
    """
    stock = torch._dynamo.convert_frame.CatchErrorsWrapper

    class Supervised(stock):  # type: ignore[misc, valid-type]
        def __call__(self, *args: Any) -> Any:
            if other_tracer() is not None:
                return _skip_once()
            result = super().__call__(*args)
            if _outcome(result).is_over_limit:
                on_limit()
            return result

    for frame in _stack():
        if frame.f_code is stock.__call__.__code__ and type(frame.f_locals["self"]) is stock:
            frame.f_locals["self"].__class__ = Supervised


def traced_output() -> Any:
    """Within a backend: Dynamo's record of the trace that gave the graph."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


def traced_code() -> list[CodeType]:
    """Within a backend: that of each function that the trace went through."""
    return list(torch._guards.TracingContext.get().traced_code)


def is_whole(graph: GraphModule) -> bool:
    """Whether tracing reached the end of the frame, with no graph break."""
    return not getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", True)


def is_dropped(guards: Any) -> bool:
    """By `torch.compiler.reset()`, or because an object that the graph depends on has died."""
    return guards.cache_entry is None


def forget_graphs(code: CodeType) -> None:
    """They and the code refer to each other, in a way that the garbage collector cannot see."""
    _frames.reset_code(code)


def is_assumed_constant(function: object) -> bool:
    """Whether a trace took its result as given, as `assume_constant_result` allows."""
    return type(function) is FunctionType and "_dynamo_marked_constant" in vars(function)


def may_call_directly() -> bool:
    """Whether Dynamo's wrapper would do no more than run the code whose guards pass."""
    current = torch._dynamo.eval_frame._stance
    return (
        current.backend is None
        and current.stance != "force_eager"
        and _frames.get_eval_frame_callback() is None
    )


def direct_call(code: CodeType, scope: dict[str, Any]) -> Callable[..., Any]:
    """The code of a whole frame as a function, for use while `may_call_directly`."""
    # Each graph comes in a wrapper that switches Dynamo off, as it already is.
    graphs = {
        name: scope[name]._torchdynamo_orig_callable
        for name in code.co_names
        if name.startswith("__compiled_fn")
    }
    function = FunctionType(code, scope | graphs)

    def call(*args: Any) -> Any:
        # A graph that raises does not leave the autocast or the transform that it has entered.
        with torch._C._PreserveDispatchKeyGuard():
            try:
                return function(*args)
            except BaseException:
                torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
                raise

    return call
