"""What errors, reports and commands share in their wording."""

import importlib.util
from collections.abc import Sequence


def require(library: str, feature: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ImportError(f"{feature} needs {library}: pip install {library}")


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.{int(unit != 'B')}f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines under the header `rows[0]`, without the columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
