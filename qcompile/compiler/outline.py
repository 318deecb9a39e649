"""How a lowered graph runs: its programs, and the calls around them."""

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..passes.graph.spellings import VIEWS, call, spelling, viewed
from ..passes.graph.values import SYMBOLIC, example, is_tensor
from ..program.program import Program


class Outline(NamedTuple):
    programs: tuple[Program, ...]
    calls: tuple[tuple[str, ...], ...]
    """The operators that run as written before each program, and last those after all of them."""
    why_no_replay: str | None = None
    """What keeps a GPU from replaying it as a CUDA graph."""


def outline(graph: Graph) -> Outline:
    programs, calls = [], [list[str]()]
    for node in graph.nodes:
        if "program" in node.meta:
            programs.append(node.meta["program"])
            calls.append([])
        elif node.op.startswith("call") and _computes(node):
            calls[-1].append(spelling(node) or getattr(node.target, "__name__", str(node.target)))
    return Outline(tuple(programs), tuple(map(tuple, calls)))


def _computes(node: Node) -> bool:
    """Views, sizes and the parts of a result cost next to nothing."""
    name, args = call(node)
    is_part = name == "getitem" and not isinstance(args[1], Node | tuple)
    is_view = name in VIEWS and (viewed(node) is not None or not is_tensor(node))
    return not (is_part or is_view or isinstance(example(node), (*SYMBOLIC, torch.Size)))
