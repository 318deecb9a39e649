"""Makes a transposed residual stream dense, where nothing can tell, so that its additions fuse.

A convolution before the first block leaves channels outermost, and each addition inherits that.
"""

from torch.fx import Graph, Node

from .graph import nodes
from .graph.editing import emit, evaluate
from .graph.effects import Effects
from .graph.spellings import call, is_in_place
from .graph.values import all_equal, is_contiguous, is_float, shape


def densify(graph: Graph, effects: Effects) -> None:
    free: dict[Node, None] = {}
    for node in reversed(graph.nodes):
        is_sum = call(node).name == "add" and is_float(node) and not is_in_place(node)
        unseen = is_sum and all(
            user in free or user.target in (nodes.norm, nodes.linear) for user in node.users
        )
        if unseen and not is_contiguous(node) and not effects.is_written(node):
            free[node] = None
    for node in reversed(free):
        for source in node.all_input_nodes:
            whole = is_float(source) and all_equal(shape(source), shape(node))
            if whole and not is_contiguous(source):
                node.replace_input_with(source, emit(node, "contiguous", source))
        evaluate(node)
