"""Needs no guard for a question such as `length > 1` where both answers lead to the same graph.

A function that asks one is traced with this call's answer, and then with the other. If the nodes
and the result are the same, and neither changes an object, the second trace is dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.variables import ConstantVariable
from torch.fx import Node

from .guards import modes
from .journal import Journal, Mark
from .outlines import Outlines, match

_MOST_NODES = 64
"""A longer function is not worth tracing twice."""


class _Differs(Exception):
    pass


@dataclass
class _Call:
    may_assume: bool
    size: Any = None
    is_one: bool = False
    asked: list[torch.SymBool] = field(default_factory=list)


class Branches:
    def __init__(self, journal: Journal, outlines: Outlines, refused: set[CodeType]) -> None:
        """`refused` outlasts a restart."""
        self._journal, self._outlines, self._refused = journal, outlines, refused
        self._calls: list[_Call] = []

    def answer(self, variable: Any) -> Any:
        """In the place of a symbolic variable that Dynamo has just made."""
        value = getattr(variable, "sym_num", None)
        if not isinstance(value, torch.SymBool) or not self._calls:
            return variable
        call, sizes = self._calls[-1], self._journal.output.shape_env
        cases = sizes.by_case(value.node.expr) if call.may_assume else None
        if cases is None or call.size not in (None, cases[0]):
            return variable
        if call.size is None:
            call.size, call.is_one = cases[0], sizes.backed_var_to_val[cases[0]] == 1
        call.asked.append(value)
        return ConstantVariable.create(cases[1] if call.is_one else cases[2])

    def inline(self, code: CodeType, trace: Callable[[], Any], arguments: list[Any]) -> Any:
        """`trace` traces one call of a function."""
        mark, call = self._journal.mark(), _Call(code not in self._refused)
        is_same = False
        try:
            result = self._trace(call, trace)
            is_same = bool(call.asked) and self._is_same(code, call, trace, mark, arguments, result)
            return result
        finally:
            for question in () if is_same else call.asked:
                bool(question)

    def _trace(self, call: _Call, trace: Callable[[], Any]) -> Any:
        self._calls.append(call)
        try:
            return trace()
        finally:
            self._calls.pop()

    def _is_same(
        self, code: CodeType, call: _Call, trace: Callable[[], Any], start: Mark,
        arguments: list[Any], result: Any,
    ) -> bool:  # fmt: skip
        journal, copies = self._journal, dict[Node, Node]()
        first, mark, before = journal.nodes[start.nodes :], journal.mark(), modes()
        if len(first) > _MOST_NODES or journal.on_node is not None:
            return False
        if not journal.is_as_at(start, [arguments, result], but_for_caches=False):
            return False

        def compare(node: Node) -> None:
            old = first[len(copies)] if len(copies) < len(first) else None
            if old is None or not match(_call_of(old), _call_of(node), copies, may_add=False):
                raise _Differs
            copies[old] = node

        journal.on_node = compare
        try:
            other = self._trace(_Call(True, call.size, not call.is_one), trace)
            old, new = self._outlines.of([result, other])
            is_same = len(copies) == len(first) and match(old, new, copies, may_add=False)
        except _Differs:
            other, is_same = None, False
        except TorchDynamoException:
            self._give_up(code)
        finally:
            journal.on_node = None
        if modes() != before or not journal.is_as_at(mark, [arguments, result], False):
            self._give_up(code)
        while len(journal.nodes) > mark.nodes:
            journal.output.remove_node(journal.nodes.pop())
        return is_same

    def _give_up(self, code: CodeType) -> None:
        """The other answer has left marks that cannot be taken back."""
        self._refused.add(code)
        self._journal.restart(f"{code.co_name} depends on whether a size is 1")


def _call_of(node: Node) -> tuple[Any, ...]:
    return node.op, node.target, node.args, node.kwargs
