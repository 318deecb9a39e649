"""A graph's sites and its plan for the CPU as plain data, and back."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from ..config import Config
from ..facts import plain as expressions
from ..facts.expressions import Inexpressible
from ..kernels.selection import Route
from ..passes.finders.linears import WeightView
from ..passes.graph.sites import Site
from ..program import records
from ..program.checking import Checked
from ..program.program import Program
from . import calls
from .lowering import Lowered, Parts, Piece, binder
from .outline import Outline
from .planning import Place, Plan, Planner, Roles

_CPU = torch.device("cpu")


class StalePlan(Exception):
    """The call needs the graph itself, and so a trace."""


def needs_the_graph(*_: Any) -> NoReturn:
    raise StalePlan


def to_plain(planner: Planner, plan: Plan) -> dict[str, Any]:
    lowered = plan.lowered
    if lowered is None or planner.sharded or planner.attributes:
        raise Inexpressible("its graph has no kernel, or holds weights of its own")
    if any(place.device != _CPU for place in planner.places):
        raise Inexpressible("only plans for the CPU are stored")
    providers = [route.kernel and route.kernel.provider for route in plan.routes]
    pieces = [
        [providers.index(provider), records.to_plain(program), constants]
        for provider, program, constants in lowered.parts.pieces
    ]
    return {
        "places": [
            [place.kind, place.weight, place.view, records.to_plain(place.site), place.left]
            for place in planner.places
        ],
        "weights": planner.weights,
        "paths": planner.paths,
        "kernels": _hashes(plan.routes),
        "folds": plan.folds,
        "programs": pieces,
        "direct": lowered.parts.direct,
        "calls": expressions.to_plain(lowered.parts.calls(), [calls.INPUTS]),
        "outline": lowered.outline.calls,
    }


def _hashes(routes: list[Route]) -> list[str | None]:
    return [None if route.kernel is None else route.kernel.config_hash for route in routes]


class StoredPlan:
    def __init__(self, plain: Mapping[str, Any], config: Config) -> None:
        self._plain = plain
        places = [
            Place(
                kind,
                weight,
                view and _view(*view),
                _CPU,
                None,
                records.from_plain(site, Site | None),
                left,
            )
            for kind, weight, view, site, left in plain["places"]
        ]
        self.planner = Planner(config, places, plain["weights"], plain["paths"])
        self._calls = expressions.from_plain(plain["calls"], [calls.INPUTS], calls.Operations())
        self._programs = [records.from_plain(x, Program) for _, x, _ in plain["programs"]]
        for program in self._programs:
            Checked(program)

    def plan(self, roles: Roles, compare: object = None) -> Plan:
        """Selection runs again, since the CPU, the kernels or the weights' names may be others."""
        plain, routes = self._plain, self.planner.select(roles)
        if compare is not None or _hashes(routes) != plain["kernels"]:
            raise StalePlan
        kernels: list[Any] = [route.kernel for route in routes]
        for kernel in filter(None, kernels):
            kernel.load()
        pieces = [
            Piece(kernels[place].provider, program, constants)
            for program, (place, _, constants) in zip(
                self._programs, plain["programs"], strict=True
            )
        ]
        parts = Parts(pieces, plain["direct"], lambda: self._calls)
        outline = Outline(tuple(self._programs), tuple(map(tuple, plain["outline"])))
        lowered = Lowered(calls.to_function(self._calls), binder(parts), outline, parts)
        return Plan(routes, plain["folds"], lowered)


def _view(shape: list[int], strides: list[int], offset: int) -> WeightView:
    return WeightView(tuple(shape), tuple(strides), offset)
