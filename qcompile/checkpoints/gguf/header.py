"""A GGUF file's metadata and its table of tensors, from a stream.

The `gguf` package's reader needs the whole file on disk, and makes several arrays for each token of
the vocabulary, which takes seconds and more memory than a small model.
"""

import io
import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import gguf

from ..folder import CheckpointError

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""struct's letter for each `gguf.GGUFValueType` of a fixed size."""
_LONGEST_KEPT = 1 << 12
"""Longer strings and arrays belong to the tokenizer."""
_MOST_ENTRIES, _MOST_STRINGS, _MOST_DIMENSIONS = 1 << 16, 1 << 22, 4


class Entry(NamedTuple):
    shape: tuple[int, ...]
    type: str
    """Such as `Q4_K`."""
    start: int
    row_bytes: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    """With None for what is too long to keep."""
    entries: dict[str, Entry]


def read_header(stream: BinaryIO, source: Path) -> Header:
    """Also checks that each tensor lies within the file."""
    parser = _Parser(stream, source)
    if parser.bytes(4) != b"GGUF" or parser.number("I") not in (2, 3):
        parser.fail("it is no little-endian GGUF file of version 2 or 3")
    tensors, keys = parser.count(_MOST_ENTRIES), parser.count(_MOST_ENTRIES)
    metadata = {parser.name(): parser.value(parser.number("I")) for _ in range(keys)}
    entries = dict(parser.entry() for _ in range(tensors))
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if len(entries) < tensors or not isinstance(alignment, int) or alignment < 1:
        parser.fail("it lists a tensor twice, or has no valid alignment")
    first = end = -(-stream.tell() // alignment) * alignment
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].start):
        if first + entry.start < end:
            parser.fail(f"tensor {name} overlaps the one before it")
        entries[name] = entry._replace(start=first + entry.start)
        if (
            end := first + entry.start + math.prod(entry.shape[:-1]) * entry.row_bytes
        ) > parser.size:
            parser.fail(f"it ends before tensor {name} does")
    return Header(metadata, entries)


class _Parser:
    def __init__(self, stream: BinaryIO, source: Path) -> None:
        self.stream, self.source = stream, source
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(0)

    def fail(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.source} is truncated or damaged: {cause}")

    def bytes(self, size: int) -> bytes:
        if len(data := self.stream.read(size)) < size:
            self.fail("it ends within its header")
        return data

    def skip(self, size: int) -> None:
        if size > self.size or self.stream.seek(size, io.SEEK_CUR) > self.size:
            self.fail("it ends within its header")

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.bytes(struct.calcsize(f"<{letter}")))[0]

    def count(self, most: int, letter: str = "Q") -> int:
        if (count := int(self.number(letter))) > most:
            self.fail(f"its header has a count of {count}")
        return count

    def name(self) -> str:
        return self.bytes(self.count(_LONGEST_KEPT)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == gguf.GGUFValueType.STRING:
            size = self.number("Q")
            return (
                self.skip(size)
                if size > _LONGEST_KEPT
                else self.bytes(size).decode(errors="replace")
            )
        if kind != gguf.GGUFValueType.ARRAY:
            self.fail(f"its metadata has the unknown type {kind}")
        kind, count = self.number("I"), self.count(_MOST_STRINGS)
        if kind in _SCALARS and count <= _LONGEST_KEPT:
            return [self.number(_SCALARS[kind]) for _ in range(count)]
        if kind in _SCALARS:
            return self.skip(count * struct.calcsize(f"<{_SCALARS[kind]}"))
        if kind != gguf.GGUFValueType.STRING:
            self.fail(f"its metadata has an array of type {kind}")
        for _ in range(count):
            self.skip(int.from_bytes(self.bytes(8), "little"))
        return None

    def entry(self) -> tuple[str, Entry]:
        name, rank = self.name(), self.count(_MOST_DIMENSIONS, "I")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        number, start = self.number("I"), self.number("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            self.fail(f"tensor {name} has type {number}, which the gguf package does not know")
        kind, (width, size) = gguf.GGMLQuantizationType(number), gguf.GGML_QUANT_SIZES[number]
        if not shape or 0 in shape or shape[-1] % width:
            self.fail(f"tensor {name} has shape {list(shape)}, which {kind.name} cannot have")
        return name, Entry(shape, kind.name, start, shape[-1] // width * size)
