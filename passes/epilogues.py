"""Joins a convolution with the batch norm, activation and residual that follow it."""

from collections.abc import Iterable

from torch.fx import Graph, Node

from .graph import nodes
from .graph.editing import emit, erase, sole_user
from .graph.effects import Effects
from .graph.sites import BatchNorm, Epilogue
from .graph.spellings import call, is_in_place
from .graph.values import all_equal, dtype, example, is_float, shape


def fuse_epilogues(graph: Graph, sites: Iterable[Node], effects: Effects) -> None:
    """Of the convolutions among `sites`, and of the norms that are left. Each node stays itself."""
    for node in [site for site in sites if site.target is nodes.convolution]:
        while (user := _follower(node, effects)) and (grown := _grow(node, user)) is not None:
            _absorb(node, user, 4, grown)
    for node in graph.find_nodes(op="call_function", target=nodes.channel_norm):
        if (user := _follower(node, effects)) and user.target is nodes.activation:
            _absorb(node, user, 3, user.args[1])


def _follower(node: Node, effects: Effects) -> Node | None:
    user = sole_user(node)
    is_alike = is_float(user) and dtype(user) is dtype(node) and all_equal(shape(user), shape(node))
    if user is None or not is_alike or is_in_place(user) or not effects.can_move([node], user):
        return None
    return user


def _absorb(node: Node, user: Node, position: int, argument: object) -> None:
    """The node moves to its user, since a residual may be computed between them."""
    user.prepend(node)
    node.update_arg(position, argument)  # type: ignore[arg-type]
    node.meta["example_value"] = example(user)
    user.replace_all_uses_with(node)
    erase(user)


def _grow(node: Node, user: Node) -> Epilogue | None:
    epilogue = node.args[4]
    assert isinstance(epilogue, Epilogue)
    norm, activation, residual, _ = epilogue
    if user.target is nodes.activation and (activation or residual):
        return epilogue._replace(rectified=True) if user.args[1] == "relu" else None
    if user.target is nodes.activation:
        return epilogue._replace(activation=str(user.args[1]))
    if user.target is nodes.channel_norm:
        is_first = epilogue == Epilogue() and user.args[2:] == (0, None)
        return Epilogue(user.args[1]) if is_first else None  # type: ignore[arg-type]
    name, args = call(user)
    other = args[args[0] is node] if name in ("add", "mul") else None
    if not is_float(other) or other is node or residual or epilogue.rectified:
        return None
    if name == "add" and all_equal(shape(other), shape(node)):
        return epilogue._replace(residual=other)
    # A frozen batch norm is often spelled as `x * weight + bias`.
    is_next = not activation and (norm is None or (name == "add" and norm.bias is None))
    if is_next and shape(other) == (*[1] * (len(shape(node)) - 1), shape(node)[-1]):
        norm, vector = norm or BatchNorm(), emit(user, "flatten", other)
        return Epilogue(BatchNorm(weight=vector) if name == "mul" else norm._replace(bias=vector))
    return None
