"""What runs where, and why: the result of `explain` and `audit`."""

import dataclasses
import glob
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..messages import format_bytes, table

# Rounding to int8 costs a layer about 1%. A site is worth skipping only well above that.
_TOLERABLE_ERROR = 0.03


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
        """Why it stayed as written, or fell back to another provider."""
        provider = (self.kernel or "").partition("_")[0]
        reasons = [why for name, why in self.rejected.items() if name.partition("_")[0] != provider]
        return reasons[-1] if reasons else ""


@dataclass(frozen=True, repr=False)
class Report:
    sites: list[Site]
    coverage: float
    """The share, by size, of the model's weight matrices that run in quantized kernels."""
    graphs: int
    config_hash: str
    notes: list[str] = field(default_factory=list)

    @property
    def suggested_skip(self) -> list[str]:
        """After an audit, the sites whose error stands out, worst first, as a value for `skip`."""
        errors = {
            site.name: site.error
            for site in self.sites
            if site.error is not None and site.kind == "linear"
        }
        limit = (
            max(_TOLERABLE_ERROR, 3 * statistics.median_low(errors.values()))
            if len(errors) > 2
            else _TOLERABLE_ERROR
        )
        worst = sorted(errors, key=errors.__getitem__, reverse=True)
        return [glob.escape(name) or "*" for name in worst if not errors[name] <= limit]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"suggested_skip": self.suggested_skip}

    def __repr__(self) -> str:
        graphs = f"{self.graphs} graph{'s' * (self.graphs != 1)}"
        share = f"{self.coverage:.1%} of weights quantized"
        lines = [f"qcompile: {share}, {graphs}, config {self.config_hash}"]
        groups: dict[object, list[Site]] = defaultdict(list)
        for site in self.sites:
            groups[_numberless(site.name), site.kind, site.kernel, site.shape, site.reason].append(
                site
            )
        header = ["site", "count", "kernel", "format", "before", "after", "error", "why"]
        lines += table([header, *map(_row, groups.values())]) if groups else []
        if any(site.error is not None for site in self.sites):
            skip = self.suggested_skip
            lines.append(f"suggested: skip={skip}" if skip else "no site's error calls for skip")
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
