"""Rewrite rules as data, and the matcher that runs them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from . import nodes
from .effects import Effects
from .spellings import call, uncast, viewed
from .values import number

_COMMUTATIVE = ("add", "mul")


@dataclass(frozen=True)
class Var:
    """Matches anything, and the same thing wherever its name recurs."""

    name: str


class Op:
    """Matches a call by its canonical name, looking through floating-point conversions."""

    def __init__(self, name: str, *args: object) -> None:
        self.name = name
        self.args = args


@dataclass(frozen=True)
class Match:
    bound: dict[str, Any]
    covered: tuple[Node, ...]


Rule = tuple[Op, Callable[..., bool]]
"""A pattern, and a function of the matched node and the variables that says if it rewrote it."""


def matches(pattern: object, value: Any, so_far: Match) -> Iterator[Match]:
    if isinstance(pattern, Var) or (isinstance(pattern, Op) and pattern.name != "cast"):
        while uncast(value) is not value:
            so_far, value = Match(so_far.bound, (*so_far.covered, value)), call(value).args[0]
    if isinstance(pattern, Var):
        if so_far.bound.get(pattern.name, value) == value:
            yield Match(so_far.bound | {pattern.name: value}, so_far.covered)
    elif isinstance(pattern, Op):
        name, args = call(value)
        if name == pattern.name:
            inside = Match(so_far.bound, (*so_far.covered, value))
            for order in (args, args[::-1]) if name in _COMMUTATIVE else (args,):
                yield from matches(pattern.args, order, inside)
    elif isinstance(pattern, tuple):
        if isinstance(value, Sequence) and len(value) == len(pattern):
            for first in matches(pattern[0], value[0], so_far) if pattern else ():
                yield from matches(pattern[1:], value[1:], first)
            if not pattern:
                yield so_far
    elif pattern == number(value):
        yield so_far


def apply_rules(graph: Graph, rules: Sequence[Rule], effects: Effects) -> None:
    """Rewrites each node, in order, by the first rule that takes it."""
    by_name: dict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        by_name[rule[0].name].append(rule)
    for node in list(graph.nodes):
        for pattern, rewrite in by_name[call(node).name]:
            found = matches(pattern, node, Match({}, ()))
            if any(
                _can_move(match, node, effects) and rewrite(node, **match.bound) for match in found
            ):
                break


def _can_move(match: Match, to: Node, effects: Effects) -> bool:
    # A rule may build on a canonical node that a variable holds, or that one is a view of.
    held = [viewed(value) or value for value in match.bound.values() if isinstance(value, Node)]
    canonical = [node for node in held if node.target in (nodes.norm, nodes.rotary)]
    return effects.can_move([*match.covered, *canonical], to)
