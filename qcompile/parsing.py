"""Reads option values as people type them. Each parser raises ValueError saying what to use."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Parser = Callable[[Any], Any]

_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def unquoted(value: object) -> str:
    """Env files and Windows shells leave their quotes in the value."""
    text = str(value).strip()
    return (
        text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
    )


def nearest(word: str, known: Iterable[str], cutoff: float = 0.0) -> str:
    """A question naming the most similar known word, or nothing if none is within `cutoff`."""
    close = difflib.get_close_matches(word, list(known), 1, cutoff)
    return f" (did you mean {close[0]}?)" if close else ""


def listing(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]


def one_of(*values: str, aliases: Mapping[str, str] | None = None) -> Parser:
    meanings = {value: value for value in values} | dict(aliases or {})

    def parse(value: object) -> str:
        word = unquoted(value).lower().replace("-", "_").removeprefix("torch.")
        if word not in meanings:
            raise ValueError(f"use {listing(values)}{nearest(word, values, 0.5)}")
        return meanings[word]

    return parse


def switch(value: object) -> bool:
    if (word := unquoted(value).lower()) not in _SWITCH:
        raise ValueError("use 1 or 0, true or false, on or off, yes or no")
    return _SWITCH[word]


def count(value: object) -> int:
    if not re.fullmatch(r"[1-9]\d*(_\d+)*", text := unquoted(value)):
        raise ValueError("use a positive whole number, such as 4096")
    return int(text)


def count_or_zero(value: object) -> int:
    if not re.fullmatch(r"\d+", text := unquoted(value)):
        raise ValueError("use 0 or a positive whole number, such as 4")
    return int(text)


def names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.split(r"[,;\s]+", unquoted(value))
    items: list[Any] = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("use a list of names, or one string with commas between them")
    words = tuple(filter(None, map(unquoted, sorted(items) if isinstance(value, set) else items)))
    if any(re.search(r"^\[?['\"]|['\"]\]?$", word) for word in words):
        raise ValueError("write the names with commas between them, without brackets or quotes")
    return words


def folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("use the path of a folder")
    return Path(unquoted(os.fspath(value))).expanduser().absolute()
