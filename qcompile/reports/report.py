"""What runs where, and why: the result of `explain` and `audit`."""

import dataclasses
import glob
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..kernels.selection import SKIPPED
from ..messages import format_bytes, table

_USUAL_ERRORS = {"w4": 0.1, "fp8_e5m2": 0.07, "fp8": 0.04, "": 0.01}
"""What rounding costs any site, by the start of its format's name."""


@dataclass(frozen=True)
class Site:
    name: str
    """The module path."""
    kind: str
    kernel: str | None
    """None when left as written."""
    rejected: dict[str, str]
    """Each kernel that was passed over, or "all", and its reason."""
    format: str = "float"
    shape: tuple[int, ...] = ()
    bytes_before: int = 0
    bytes_after: int = 0
    error: float | None = None
    """From `audit`: the relative L2 error of this site alone against float."""

    @property
    def reason(self) -> str:
        """Why it stayed as written or in float, or fell back to another provider."""
        if self.kind == "convolution" and self.format == "float":
            return self._why_not_rounded()
        provider = (self.kernel or "").partition("_")[0]
        reasons = [why for name, why in self.rejected.items() if name.partition("_")[0] != provider]
        return reasons[-1] if reasons else ""

    def _why_not_rounded(self) -> str:
        """Each instruction set has a float kernel and a quantized one, which was asked first."""
        if self.kernel is None:
            return next(reversed(self.rejected.values()), "")
        isa = self.kernel.rpartition("float_")[2]
        return next((why for name, why in self.rejected.items() if name.endswith(isa)), "")


@dataclass(frozen=True)
class Graph:
    """How one compiled graph runs."""

    programs: int
    """Each is one native call."""
    steps: int
    before: list[str]
    between: list[str]
    after: list[str]
    """These three name the operators that run as written around the programs."""
    skipping: int = 0
    """How many steps leave out the rows that no output depends on."""

    def __str__(self) -> str:
        text = f"{_counted(self.programs, 'native program')} of {_counted(self.steps, 'step')}"
        if self.skipping:
            text += f", of which {self.skipping} skip unread rows"
        for where in ("between", "before", "after"):
            if counts := Counter(getattr(self, where)):
                names = (name if n == 1 else f"{name} x{n}" for name, n in counts.items())
                text += f"; {where}: {', '.join(names)}"
        return text


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True, repr=False)
class Report:
    sites: list[Site]
    coverage: float
    """The share, by size, of the model's weight matrices that run in quantized kernels."""
    graphs: int
    config_hash: str
    notes: list[str] = field(default_factory=list)
    kv_cache_dtype: str = "auto"
    """From `audit`: the 8-bit cache whose rounding is part of attention's error, if any."""
    outlines: list[Graph] = field(default_factory=list)
    """For each graph that has native programs, in the order of their latest calls."""

    @property
    def programs(self) -> int:
        """The most native programs that one graph runs."""
        return max((graph.programs for graph in self.outlines), default=0)

    @property
    def suggested_skip(self) -> list[str]:
        """After an audit, the sites whose error stands out, worst first, as a value for `skip`."""
        return self._skipping([site for site in self._noisy() if not self._reads_cache(site)])

    @property
    def suggested_options(self) -> dict[str, Any]:
        """After an audit, the options that mend each error that stands out, at the least cost."""
        noisy = self._noisy()
        skip = self._skipping([site for site in noisy if site.kind != "attention"])
        options: dict[str, Any] = {"skip": skip} if skip else {}
        for site in noisy:
            if site.kind == "attention" and site.format == "int8":
                options["attention_dtype"] = "float"
            if self._reads_cache(site):
                options["kv_cache_dtype"] = "auto"
        return options

    def _reads_cache(self, site: Site) -> bool:
        return site.kind == "attention" and self.kv_cache_dtype != "auto"

    def _noisy(self) -> list[Site]:
        """The sites with over three times their format's usual error, or with NaN, worst first."""

        def excess(site: Site) -> float:
            format = self.kv_cache_dtype if self._reads_cache(site) else site.format
            usual = next(x for start, x in _USUAL_ERRORS.items() if format.startswith(start))
            return math.inf if math.isnan(error := site.error or 0) else error / usual

        return sorted((site for site in self.sites if excess(site) > 3), key=excess, reverse=True)

    def _skipping(self, sites: list[Site]) -> list[str]:
        """The value replaces the present one, so it also has what is skipped already."""
        skipped = [site for site in self.sites if sites and site.reason == SKIPPED]
        return list(dict.fromkeys(glob.escape(site.name) or "*" for site in sites + skipped))

    def to_dict(self) -> dict[str, Any]:
        derived = {
            name: getattr(self, name)
            for name in ("programs", "suggested_skip", "suggested_options")
        }
        return dataclasses.asdict(self) | derived

    def __repr__(self) -> str:
        graphs = _counted(self.graphs, "graph")
        share = f"{self.coverage:.1%} of weights quantized"
        lines = [f"qcompile: {share}, {graphs}, config {self.config_hash}"]
        groups: dict[object, list[Site]] = defaultdict(list)
        for site in self.sites:
            groups[_numberless(site.name), site.kind, site.kernel, site.shape, site.reason].append(
                site
            )
        header = ["site", "count", "kernel", "format", "before", "after", "error", "why"]
        lines += table([header, *map(_row, groups.values())]) if groups else []
        lines += [
            f"{_counted(n, 'graph')} with {text}"
            for text, n in Counter(map(str, self.outlines)).items()
        ]
        if any(site.error is not None for site in self.sites):
            advice = ", ".join(f"{name}={x!r}" for name, x in self.suggested_options.items())
            lines.append(f"suggested: {advice}" if advice else "no site's error stands out")
        return "\n".join(lines + self.notes)


def _numberless(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _row(sites: list[Site]) -> list[str]:
    first, errors = sites[0], [site.error for site in sites if site.error is not None]
    name = first.name if len({site.name for site in sites}) == 1 else _numberless(first.name)
    sizes = sum(site.bytes_before for site in sites), sum(site.bytes_after for site in sites)
    return [
        f"{name or '(model)'}{' (attention)' * (first.kind == 'attention')}",
        str(len(sites)),
        first.kernel or "as written",
        first.format,
        *(format_bytes(size) if size else "" for size in sizes),
        f"{max(errors):.2%}" if errors else "",
        first.reason,
    ]
