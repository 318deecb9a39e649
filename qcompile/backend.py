"""The pipeline.

    Dynamo's graph -> capture -> canonicalize -> select -> fuse -> lower to programs -> bind -> run

Dynamo shares a graph between instances, so the stages from `select` on wait for a call's weights.
"""

import functools
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from .compiler.capture import (
    Captured,
    as_written,
    capture,
    needs_gradients,
    plain,
    why_not_rewritable,
)
from .compiler.comparing import Compare
from .compiler.handing_over import device_to_compile_for, warn_of_no_kernel
from .compiler.lowering import lower
from .compiler.planning import GraphPlanner, Plan, Roles
from .compiler.stored_plans import StoredPlan, needs_the_graph
from .config import Config
from .gil import letting_others_run
from .kernels.selection import SKIPPED, Route
from .passes.canonicalize import canonicalize, canonicalize_linears
from .passes.fuse import fuse
from .passes.graph.values import example
from .torch_internals.dynamo import (
    reset_with_dynamo,
    running_module,
    supervise_running_compile,
)
from .torch_internals.fused_layers import let_dynamo_trace_fused_layers
from .torch_internals.graphs import open_sizes_allowed, sizes_as_traced
from .torch_internals.tensors import forget_real_tensors
from .weights.binding import Binder
from .weights.notes import set_note
from .weights.records import Record

FindModel = Callable[[], nn.Module | None]
"""Gives the module that names are relative to, if there is one."""


def compile_graph(
    module: GraphModule,
    inputs: list[Any],
    config: Config,
    model: FindModel,
    mode: str | None = None,
) -> Callable[..., Any]:
    captured, original = capture(module, inputs), as_written(module)
    reason = why_not_rewritable(captured.graph)
    as_trained = original
    if reason is None and _quantizes_training(config, inputs):
        train = functools.partial(_for_training, config, model)
        as_trained = train(capture(module, inputs, train))
    if needs_gradients(captured.graph):
        if as_trained is not original:
            return as_trained
        reason = "the call needs gradients; torch.no_grad() turns the speed on"
        if not getattr(model(), "training", True):
            _warn_of_gradients()
    if reason is None:
        with open_sizes_allowed():
            canonicalize(captured.graph)
    return _bind(GraphPlanner(captured, config, reason), mode, original, model, as_trained)


def _bind(
    planner: GraphPlanner, mode: str | None, original: Callable[..., Any], model: FindModel,
    as_trained: Callable[..., Any] | None = None,
) -> Binder:  # fmt: skip
    forget_real_tensors(map(example, planner.captured.graph.find_nodes(op="placeholder")))
    make_plan = functools.partial(plan, planner, mode)
    return Binder(planner, make_plan, original, model, as_trained, _log_report)


def plan(
    planner: GraphPlanner, mode: str | None, roles: Roles, compare: Compare | None = None
) -> Plan:
    routes = planner.select(roles)
    if not (any(route.kernel for route in routes) or _goes_to_inductor(planner, routes)):
        return Plan(routes, [], None)
    with sizes_as_traced(planner.captured.graph), letting_others_run():
        graph, kernels, folds = planner.route(routes, compare)
        kernels = {} if planner.captured.for_training else kernels | fuse(graph, kernels)
        return Plan(routes, folds, lower(planner.captured.root, graph, kernels, mode))


def _goes_to_inductor(planner: GraphPlanner, routes: list[Route]) -> bool:
    """Whether a graph with no kernel is on a GPU, where running as written would be slower."""
    if planner.reason_to_leave is not None or planner.captured.for_training:
        return False
    if (device := device_to_compile_for(planner.captured.graph, {})) is None:
        return False
    places = zip(planner.places, routes, strict=True)
    reasons = [[*route.rejected.values()][-1] for place, route in places if place.kind == "linear"]
    if reasons and SKIPPED not in reasons:
        warn_of_no_kernel(device.type, reasons[0])
    return True


def _quantizes_training(config: Config, inputs: list[Any]) -> bool:
    devices = {x.device.type for x in inputs if isinstance(x, Tensor)}
    return any(config.for_device(device).quantize_training for device in devices)


def _for_training(config: Config, model: FindModel, captured: Captured) -> Binder:
    original = plain(captured)
    with open_sizes_allowed():
        canonicalize_linears(captured.graph)
    return _bind(GraphPlanner(captured, config, None), None, original, model)


@functools.cache
def _warn_of_gradients() -> None:
    warnings.warn(
        "qcompile leaves a call that needs gradients in float, even in eval mode. "
        "Call the model under torch.no_grad() or torch.inference_mode() to turn the speed on.",
        stacklevel=1,
    )


def _log_report(model: nn.Module) -> None:
    if (logger := logging.getLogger("qcompile")).isEnabledFor(logging.INFO):
        from .reports.explaining import explain

        logger.info("%s", explain(model))


def set_log_level(config: Config) -> None:
    if config.log is not None:
        logger = logging.getLogger("qcompile")
        logger.setLevel(config.log.upper())
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())


def _note_recompile_limit() -> None:
    if (model := running_module()) is not None:
        set_note(
            model,
            "graph limit",
            "New kinds of call run in float, because torch.compile has reached its limit of "
            "graphs. qcompile.compile needs fewer and allows more.",
        )


class NamedBackend:
    """What `torch.compile(backend="qcompile")` finds."""

    __name__ = "qcompile"

    def __init__(self) -> None:
        self._environment: Config | None = None

    def __call__(
        self,
        module: GraphModule,
        inputs: list[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        """`mode` goes to Inductor, which takes part only on a GPU."""
        if self._environment is None:
            self._environment = Config()
            reset_with_dynamo(self)
        config = self._environment.with_options(**options or {})
        if config.disable:
            return as_written(module)
        set_log_level(config)
        supervise_running_compile(_note_recompile_limit)
        return compile_graph(module, inputs, config, running_module, mode)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        self._environment = None
        Record.forget_all()


class ModelBackend:
    """The backend of one model, whose graphs no other model shares."""

    __name__ = "qcompile"

    def __init__(self, model: FindModel, config: Config) -> None:
        """Dynamo keeps a backend for good, so `model` must hold only a weak reference."""
        self._model = model
        self.config = config

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return compile_graph(module, inputs, self.config, self._model)

    def restore(self, stored: StoredPlan) -> Binder:
        """In the place of a graph."""
        graph = needs_the_graph
        return Binder(stored.planner, stored.plan, graph, self._model, graph, _log_report)

    def reset(self) -> None:
        Record.forget_all()


named_backend = NamedBackend()
let_dynamo_trace_fused_layers()
