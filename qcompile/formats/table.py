"""The table of code types, and the formats that strings and options name."""

import functools
import re

import torch

from .blocks import BLOCK_CODES
from .format import CodeType, Format
from .fp8 import Fp8
from .int8 import Int8
from .uint4 import Uint4
from .uint8 import Uint8

CODE_TYPES: list[CodeType] = [
    Int8(),
    Uint4(),
    Uint8(),
    Fp8(),
    *BLOCK_CODES,
]
"""Of the rows with one `weight_dtype`, float weights are rounded to the first."""


def code_type_named(name: str) -> CodeType:
    for code_type in CODE_TYPES:
        if code_type.name == name:
            return code_type
    raise ValueError(f"{name!r} is an unknown type of code")


@functools.cache
def parse_format(text: str) -> Format:
    """The inverse of `str`."""
    pattern = r"(\w+),(\d+),(float32|bfloat16|float16),(\w+)(,conditioned)?(,nested)?"
    parts = re.fullmatch(pattern, text)
    if parts is None:
        raise ValueError(f"{text!r} is not a format such as 'uint4,32,bfloat16,rotated'")
    code_type, scale_dtype = code_type_named(parts[1]), getattr(torch, parts[3])
    return Format(code_type, int(parts[2]), scale_dtype, parts[4], bool(parts[5]), bool(parts[6]))


def choose_format(
    weight_dtype: str, group_size: int | None, in_features: int, is_output_layer: bool = False
) -> Format:
    """The format that a float weight is rounded to."""
    code_type = next(row for row in CODE_TYPES if row.weight_dtype == weight_dtype)
    if is_output_layer and code_type.output_layer_dtype is not None:
        return choose_format(code_type.output_layer_dtype, group_size, in_features)
    return code_type.choose_format(group_size, in_features)
