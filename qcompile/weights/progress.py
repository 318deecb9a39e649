"""A progress bar for the first packing of a large model, which takes seconds to minutes."""

from collections.abc import Iterator, Mapping

LARGE = 100_000_000
"""Weights. Fewer are packed in about a second."""


def with_progress(sizes: Mapping[int, int]) -> Iterator[int]:
    """Yields each place, given how many weights it has yet to pack."""
    if (total := sum(sizes.values())) < LARGE:
        yield from sizes
        return
    from tqdm.auto import tqdm

    with tqdm(desc="qcompile: packing", total=total, unit=" weights", unit_scale=True) as bar:
        for place, size in sizes.items():
            yield place
            bar.update(size)
