"""A linear layer's operations and bytes, stated once, and what follows from them."""

import functools
import re
from typing import NamedTuple

import sympy
import torch

from ..parsing import listing, nearest, unquoted

tokens, inputs, outputs, width = sympy.symbols("tokens inputs outputs width", positive=True)
rate, bandwidth = sympy.symbols("rate bandwidth", positive=True)

OPERATIONS = 2 * tokens * inputs * outputs
BYTES = width * (inputs * outputs + tokens * inputs + tokens * outputs)
"""`width` is the bytes per element."""
SECONDS = sympy.Max(OPERATIONS / rate, BYTES / bandwidth)


class Roofs(NamedTuple):
    """Operations per second in bfloat16 and in int8, and bytes read per second."""

    bfloat16: float
    int8: float
    bandwidth: float

    def symbols(self, element_bytes: float) -> dict[sympy.Symbol, float]:
        speed = self.int8 if element_bytes <= 1 else self.bfloat16
        return {rate: speed, bandwidth: self.bandwidth, width: element_bytes}


CHIPS = {
    "TPU v5e": Roofs(197e12, 394e12, 810e9),
    "TPU v5p": Roofs(459e12, 918e12, 2800e9),
    "TPU v6e": Roofs(918e12, 1840e12, 1640e9),
    "H100": Roofs(989e12, 1979e12, 3350e9),
    "H200": Roofs(989e12, 1979e12, 4800e9),
}
TYPICAL_CPU = Roofs(865e9, 1730e9, 42e9)
"""Two cores of AMD Zen 5. More cores raise both roofs, until the memory bus is full."""

_SPELLINGS = {"v5lite": "v5e", "v5litepod": "v5e", "v5": "v5p", "v6lite": "v6e", "trillium": "v6e"}
_GENERAL_BUDGET = {"serving": 2048, "offline": 8192}


def seconds(
    roofs: Roofs, count: int, in_features: int, out_features: int, element_bytes: float = 1
) -> float:
    """The least time that a layer can take for `count` tokens."""
    sizes = {tokens: count, inputs: in_features, outputs: out_features}
    return float(SECONDS.subs(roofs.symbols(element_bytes) | sizes))


@functools.cache
def _balance() -> sympy.Expr:
    """The token count at which a large layer's operations take as long as its bytes."""
    operations, size = (term.expand().coeff(inputs * outputs) for term in (OPERATIONS, BYTES))
    return (rate / bandwidth) / (operations / size / tokens)


def balance(roofs: Roofs, element_bytes: int = 1) -> float:
    """Calls with fewer tokens are bound by memory, and calls with more by compute."""
    return float(_balance().subs(roofs.symbols(element_bytes)))


def chip_of(device: torch.device | str) -> str | None:
    """The key in CHIPS of a torch device or a chip's name, however it is spelled."""
    name = unquoted(device).lower()
    if re.fullmatch(r"xla(:\d+)?", name):
        from torch_xla.core.xla_model import xla_device_kind

        name = xla_device_kind().lower()
    elif re.fullmatch(r"cuda(:\d+)?", name) and torch.cuda.is_available():
        name = torch.cuda.get_device_name(name).lower()
    # A slice such as v5e-8 or v5litepod-256 is made of the same chips.
    words = (
        re.sub(r"[^a-z0-9]", "", re.sub(r"-\d+$", "", name))
        .removeprefix("google")
        .removeprefix("tpu")
    )
    words = _SPELLINGS.get(words, words)
    return next(
        (chip for chip in CHIPS if chip.lower() == f"tpu {words}" or chip.lower() in words), None
    )


def token_budget(device: torch.device | str, usage: str = "serving", largest_item: int = 0) -> int:
    """How many tokens one step should take, and never fewer than `largest_item`.

    A TPU's figure is the next power of two above 1.25 times its balance, and twice that offline.
    Elsewhere the balance is far too few tokens to cover the cost of a call.
    """
    if (known := unquoted(usage).lower()) not in _GENERAL_BUDGET:
        choices = list(_GENERAL_BUDGET)
        hint = nearest(known, choices, 0.5)
        raise ValueError(f'usage="{usage}" is not supported; use {listing(choices)}{hint}')
    if not isinstance(largest_item, int) or largest_item < 0:
        raise ValueError(f"largest_item must be a count of tokens, got {largest_item!r}")
    chip, budget = chip_of(device), _GENERAL_BUDGET[known]
    if chip is not None and chip.startswith("TPU"):
        budget = 1 << int(1.25 * balance(CHIPS[chip])).bit_length() + (known == "offline")
    return max(budget, largest_item)
