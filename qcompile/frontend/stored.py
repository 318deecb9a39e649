"""Keeps a traced call in `cache_dir`, so that another process need not trace it.

An entry has the questions that Dynamo's guards ask, a digest of the answers, the script around the
graph, and the plan. It serves a call only if asking again gives the same digest. So it is stale
only where a graph in memory would be, and answers also describe each function by its bytecode.
"""

import dataclasses
import functools
import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

from torch import nn

from ..backend import ModelBackend
from ..compiler import stored_plans
from ..compiler.stored_plans import StalePlan, StoredPlan
from ..facts import plain
from ..facts.checking import Check, Fact, hold, known_from, without
from ..facts.describing import Descriptions, digest_of_files, modules_of, without_identities
from ..facts.expressions import ARGS, KWARGS, ROOTS, Inexpressible, evaluate
from ..facts.operations import OPERATIONS, READS
from ..facts.scripts import Script, local_part
from ..kernels.interface import digest
from ..torch_internals.dynamo import is_assumed_constant, reset_with_dynamo
from ..torch_internals.tracing.guards import modes
from ..weights import disk
from ..weights.binding import Binder, auditing
from ..weights.notes import set_note
from .shortcuts import Shortcut

_log = logging.getLogger("qcompile")
_TOPIC = "stored plan"
_ENTRIES_PER_KEY = 16
"""A miss reads them all, so the oldest make way."""


@dataclasses.dataclass
class _Resets:
    """Dynamo keeps this until the next `torch.compiler.reset()`, so it does not hold the model."""

    used: set[Path]
    backend: ModelBackend
    count: int = 0

    def reset(self) -> None:
        self.count += 1
        self.used.clear()
        self.backend.reset()


class StoredCalls:
    """Those of one module."""

    def __init__(self, module: nn.Module, backend: ModelBackend, folder: Path) -> None:
        self._module, self._backend, self._folder = module, backend, folder
        self._used: set[Path] = set()
        """The entries that have been loaded or written, and have no more to give."""
        self._resets = _Resets(self._used, backend)

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Only what no fact covers has to be in it. The rest keeps unlike calls' entries apart."""
        options = self._backend.config.for_device("cpu")
        settings = dataclasses.asdict(options) | {"cache_dir": None, "log": None}
        shapes = [list(weight.shape) for weight in self._module.parameters()]
        call = type(self._module).__qualname__, shapes, len(args), list(kwargs)
        return digest([_versions(), settings, modes(), call])

    def save(
        self, shortcut: Shortcut, binder: Binder, traced: Iterable[CodeType], call: tuple[Any, ...]
    ) -> None:
        """After the graph's first run, which made its plan."""
        try:
            entry = json.dumps(_entry(shortcut, binder, traced, call), separators=(",", ":"))
        except Inexpressible as reason:
            set_note(self._module, _TOPIC, f"A restart will trace again, because {reason}.")
            return
        key = self._key(*call[1:])
        path = disk.plan_path(self._folder, key, digest(entry))
        self._used.add(path)
        disk.write_text(path, entry)
        disk.remove(disk.plans(self._folder, key)[_ENTRIES_PER_KEY:])

    def load(self, call: tuple[Any, ...]) -> Shortcut | None:
        """The next that fits the call."""
        if auditing.get() or modes() is None:
            return None
        for path in disk.plans(self._folder, self._key(*call[1:])):
            if path in self._used or (text := disk.read_text(path)) is None:
                continue
            try:
                shortcut = self._shortcut(json.loads(text), call)
            except Exception as error:  # An entry from any other program must cost only time.
                _log.info("%s does not fit: %r", path, error)
                continue
            if shortcut is not None:
                self._used.add(path)
                return shortcut
        return None

    def _shortcut(self, entry: dict[str, Any], call: tuple[Any, ...]) -> Shortcut | None:
        known, questions = known_from(*call), plain.from_plain(entry["questions"], ROOTS, READS)
        facts = [Fact(question, evaluate(question, known)) for question in questions]
        if entry["digest"] != _digest(Descriptions(), facts, entry["modules"]):
            return None
        *steps, result = plain.from_plain(entry["script"], ROOTS, {*OPERATIONS, "graph"})
        script, outer = local_part(Script(steps, result))
        if outer:
            raise ValueError("it writes to more than the call's own objects")
        binder = self._backend.restore(StoredPlan(entry["plan"], self._backend.config))
        resets, stale = self._resets.count, list[bool]()
        reset_with_dynamo(self._resets)

        def run_graph(*inputs: Any) -> Any:
            try:
                return binder(*inputs)
            except StalePlan:
                stale.append(True)
                raise

        return Shortcut(
            run=script.function(run_graph),
            facts=facts,
            check=Check(facts),
            is_dropped=lambda: bool(stale) or self._resets.count != resets,
            script=lambda: script,
        )


def _entry(
    shortcut: Shortcut, binder: Binder, traced: Iterable[CodeType], call: tuple[Any, ...]
) -> dict[str, Any]:
    if shortcut.facts is None or binder.latest_plan is None:
        raise Inexpressible("some of Dynamo's guards have no form as data")
    script, outer = local_part(shortcut.script())
    facts = without_identities([*shortcut.facts, *outer])
    if not hold(without([ARGS, KWARGS], facts), known := known_from(*call)):
        raise Inexpressible("the call changes the model")
    # Dynamo guards a function by its code, so the mark is on the object that this was read from.
    owners = [
        x.operands[0]
        for x, answer in facts
        if type(answer) is CodeType and x.operands[1:] == ("__code__",)
    ]
    functions = [*(evaluate(owner, known) for owner in owners), *(answer for _, answer in facts)]
    if any(map(is_assumed_constant, functions)):
        raise Inexpressible("a function's result is assumed to be constant")
    descriptions = Descriptions()
    descriptions.digest(answer for _, answer in facts)
    modules = modules_of(set(traced) - descriptions.codes)
    return {
        "questions": plain.to_plain([question for question, _ in facts], ROOTS),
        "modules": modules,
        "digest": _digest(descriptions, facts, modules),
        "script": plain.to_plain([*script.steps, script.result], ROOTS),
        "plan": stored_plans.to_plain(binder.planner, binder.latest_plan),
    }


def _digest(descriptions: Descriptions, facts: list[Fact], modules: list[str]) -> str:
    """`modules` have the traced code that no answer leads to."""
    files = digest_of_files(str(sys.modules[name].__file__) for name in modules)
    return descriptions.digest([files, *(answer for _, answer in facts)])


def _versions() -> list[str]:
    libraries = (
        getattr(sys.modules.get(name), "__version__", "") for name in ("torch", "transformers")
    )
    return [sys.version, _own_source(), *map(str, libraries)]


@functools.cache
def _own_source() -> str:
    """Stands for qcompile's version, which a checkout keeps while its passes change."""
    packages = (sys.modules[name] for name in ("qcompile", "qcompile.passes"))
    folders = (Path(str(package.__file__)).parent for package in packages)
    return digest_of_files(path for folder in folders for path in sorted(folder.rglob("*.py")))
