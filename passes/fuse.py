"""Joins linear layers that share an input, with the norm before them and what follows each."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torch.fx import Graph, Node

from .epilogues import fuse_epilogues
from .finders.linears import product_of
from .graph import nodes
from .graph.editing import emit, erase_unused, sole_user, substitute
from .graph.effects import Effects
from .graph.spellings import call, uncast
from .graph.values import all_equal, dtype, example, is_contiguous, is_float, shape

Team = TypeVar("Team")


class _Grown(NamedTuple):
    """A branch, and the nodes that it stands for. The last of them is its result."""

    branch: nodes.Branch
    covered: list[Node]


def fuse(graph: Graph, teams: Mapping[Node, Team]) -> dict[Node, Team]:
    """Makes each linear node in `teams` part of a `fused_linear`, only ever with its own team.

    Returns each fused node's team. A convolution in `teams` takes in what follows it.
    """
    effects = Effects(graph)
    fuse_epilogues(graph, teams, effects)
    fused = {}
    for first in graph.find_nodes(op="call_function", target=nodes.linear):
        if first in teams and not first.meta.get("erased"):
            siblings = _siblings(first, teams, effects)
            fused[_fuse_siblings(siblings, effects)] = teams[first]
    return fused


def _siblings(first: Node, teams: Mapping[Node, Team], effects: Effects) -> list[Node]:
    """Stops at attention, or every decoder layer's view of an encoder would be held at once."""
    x = first.args[0]
    assert isinstance(x, Node)
    siblings, node, last = [first], first, max(x.users)
    while node is not last and (node := node.next).target is not nodes.attention:
        alike = (
            node.target is nodes.linear and teams.get(node) == teams[first] and node.args[0] is x
        )
        if alike and _is_ready(node.args[1], first) and effects.can_move([node], first):
            siblings.append(node)
    return siblings


def _is_ready(arguments: Any, at: Node) -> bool:
    return all(x < at or x.op == "placeholder" for x in arguments if isinstance(x, Node))


def _fuse_siblings(siblings: list[Node], effects: Effects) -> Node:
    first = siblings[0]
    grown = [_grow(node, siblings, effects) for node in siblings]
    gates = {node for item in grown for node in item.covered[1:] if node in siblings}
    grown = [item for item in grown if item.covered[0] not in gates]

    x = first.args[0]
    assert isinstance(x, Node)
    results = [item.covered[-1] for item in grown]
    source, norm = x, None
    needed_earlier = any(user < first for user in x.users) or any(
        item.branch.residual is x for item in grown
    )
    if x.target is nodes.norm and not needed_earlier and effects.can_move([x], first):
        source, norm = x.args  # type: ignore[assignment]
        results.append(x)

    branches = [item.branch for item in grown]
    node = emit(
        first, nodes.fused_linear, source, norm, branches, value=list(map(example, results))
    )
    parts = [
        emit(first, operator.getitem, node, i, value=example(old)) for i, old in enumerate(results)
    ]
    for old, new in zip(results, parts, strict=True):
        old.replace_all_uses_with(new)
    erase_unused(results)
    erase_unused(parts[len(branches) :])
    return node


def _grow(node: Node, siblings: list[Node], effects: Effects) -> _Grown:
    """Takes in what follows a product for as long as nothing else needs the values in between."""
    first = siblings[0]
    branch, covered = nodes.Branch(product_of(node), dtype(node)), [node]
    while (user := sole_user(covered[-1])) is not None and is_float(user) and is_contiguous(user):
        name, args = call(user)
        other = args[args[0] is covered[-1]] if name in ("add", "mul") else None
        if (
            other is covered[-1]
            or not all_equal(shape(user), shape(node))
            or not effects.can_move([user], first)
        ):
            break
        finished = branch.residual is not None
        if user.target is nodes.activation and not finished and branch.activation is None:
            branch = branch._replace(activation=str(user.args[1]))
        elif (
            name == "mul"
            and not finished
            and branch.activation
            and branch.gate is None
            and other in siblings
        ):
            if other is node or len(other.users) > 1:
                break
            branch = branch._replace(gate=product_of(other))
            covered.insert(1, other)
        elif name == "add" and not finished and is_float(other) and _is_ready([other], first):
            if not all_equal(shape(other), shape(node)):
                break
            branch = branch._replace(residual=other)
        elif uncast(user) is user:
            break
        branch = branch._replace(dtype=dtype(user))
        covered.append(user)
    return _Grown(branch, covered)


def fuse_norm_residuals(graph: Graph) -> None:
    """For models that normalize a block's result before they add it to the residual stream."""
    effects = Effects(graph)
    for node in graph.find_nodes(op="call_function", target=nodes.norm):
        name, args = call(user := sole_user(node))
        if user is None or name != "add" or not effects.can_move([node], user):
            continue
        other = args[args[0] is node]
        alike = is_float(other) and all(
            dtype(x) is dtype(node) and all_equal(shape(x), shape(node)) for x in (other, user)
        )
        if alike and other is not node and is_contiguous(user):
            substitute(user, nodes.norm_with_residual, *node.args, other)
