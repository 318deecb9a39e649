"""The options, and how arguments and environment variables resolve to them."""

import copy
import dataclasses
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import parsing
from .formats.table import CODE_TYPES
from .parsing import Parser, one_of

DEVICE_TYPES = ("cpu", "cuda", "mps", "xla", "xpu")
INSTRUCTION_SETS = (
    "amx",
    "avx512_bf16",
    "avx512_vnni",
    "avx_vnni",
    "avx2",
    "neon_i8mm",
    "neon_dot",
    "portable",
)
"""Fastest first."""

_PREFIX = "QCOMPILE_"
_LOG_LEVEL = one_of("debug", "info", "warning", "error", aliases={"warn": "warning"})
_KV_CACHE_DTYPE = one_of(
    "auto", "int8", "fp8", "fp8_e4m3", "fp8_e5m2",
    aliases={"fp8": "fp8_e4m3", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"},
)  # fmt: skip
_ISA = one_of(
    *INSTRUCTION_SETS,
    aliases={"avx512": "avx512_bf16", "avx512vnni": "avx512_vnni", "avxvnni": "avx_vnni"},
)


def _weight_dtype(value: object) -> str:
    values = dict.fromkeys(row.weight_dtype for row in CODE_TYPES)
    aliases = {alias: row.weight_dtype for row in CODE_TYPES for alias in row.aliases}
    return str(one_of(*values, "float", aliases=aliases)(value))


def _group_size(value: object) -> int:
    return int(one_of("32", "64", "128")(value))


def _option(default: Any, parse: Parser) -> Any:
    return field(default=default, metadata={"parse": parse, "option": True})


def _variable(default: Any, parse: Parser) -> Any:
    """A setting with a variable but no argument and no per-device twin."""
    return field(default=default, metadata={"parse": parse, "option": False})


@dataclass(frozen=True, init=False)
class Config:
    """Frozen options. An argument beats a per-device variable, which beats the generic one."""

    weight_dtype: str = _option("int8", _weight_dtype)
    activation_scheme: str = _option("dynamic", one_of("dynamic", "none"))
    attention_dtype: str = _option("auto", one_of("auto", "int8", "float"))
    kv_cache_dtype: str = _option("auto", _KV_CACHE_DTYPE)
    group_size: int | None = _option(None, _group_size)
    skip: tuple[str, ...] = _option((), parsing.names)
    kernels: tuple[str, ...] = _option((), parsing.names)
    disabled_kernels: tuple[str, ...] = _option((), parsing.names)
    max_model_len: int | None = _option(None, parsing.count)
    max_num_batched_tokens: int | None = _option(None, parsing.count)
    max_draft_tokens: int | None = _option(None, parsing.count_or_zero)
    quantize_training: bool = _option(False, parsing.switch)
    cache_dir: Path | None = _option(None, parsing.folder)

    disable: bool = _variable(False, parsing.switch)
    log: str | None = _variable(None, _LOG_LEVEL)
    isa: str | None = _variable(None, _ISA)

    per_device: tuple[tuple[str, str, Any], ...] = field(default=(), repr=False)
    """Device type, option and value, for each per-device variable that no argument overrides."""

    def __init__(self, **options: Any) -> None:
        environment = _read_environment()
        for name, setting in _SETTINGS.items():
            vars(self)[name] = environment.get((None, name), setting.default)
        # A generic switch that is off vetoes its twins.
        vars(self)["per_device"] = tuple(
            (device, name, value)
            for (device, name), value in environment.items()
            if device is not None and environment.get((None, name)) is not False
        )
        vars(self).update(vars(self.with_options(**options)))

    def with_options(self, **options: Any) -> "Config":
        """A copy with these arguments on top, without reading the environment again."""
        for name in options.keys() - OPTIONS:
            raise UnknownOption(f"qcompile has no option {name!r}{parsing.nearest(name, OPTIONS)}")
        given = {
            name: _parse(name, name, value)
            for name, value in options.items()
            if not _is_blank(value)
        }
        return self._with(
            per_device=tuple(twin for twin in self.per_device if twin[1] not in given), **given
        )

    def for_device(self, device_type: str) -> "Config":
        """The options in force on one type of device, with `attention_dtype="auto"` decided."""
        values = {name: value for device, name, value in self.per_device if device == device_type}
        resolved = self._with(per_device=(), **values)
        if resolved.attention_dtype != "auto":
            return resolved
        quantized = resolved.weight_dtype != "float" and resolved.activation_scheme == "dynamic"
        return resolved._with(attention_dtype="int8" if quantized else "float")

    def _with(self, **values: Any) -> "Config":
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed


class UnknownOption(TypeError, ValueError):
    """Both an unexpected keyword and a wrong key of `options=`."""


_SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config) if setting.metadata}
OPTIONS = tuple(name for name, setting in _SETTINGS.items() if setting.metadata["option"])
VARIABLES: dict[str, tuple[str | None, str]] = {
    **{f"{_PREFIX}{name}".upper(): (None, name) for name in _SETTINGS},
    **{
        f"{_PREFIX}{device}_{name}".upper(): (device, name)
        for device in DEVICE_TYPES
        for name in OPTIONS
    },
}


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not parsing.unquoted(value))


def _parse(label: str, name: str, value: object) -> Any:
    try:
        return _SETTINGS[name].metadata["parse"](value)
    except ValueError as advice:
        shown = f'"{value}"' if isinstance(value, str) else repr(value)
        raise ValueError(f"{label}={shown} is not supported; {advice}") from None


def _read_environment() -> dict[tuple[str | None, str], Any]:
    found = {}
    for variable, text in sorted(os.environ.items()):
        if variable in VARIABLES:
            if not _is_blank(text):
                found[VARIABLES[variable]] = _parse(variable, VARIABLES[variable][1], text)
        elif variable.upper().startswith(_PREFIX):
            hint = parsing.nearest(variable.upper(), VARIABLES)
            warnings.warn(
                f"{variable} is not a qcompile variable and is ignored{hint}", stacklevel=3
            )
    return found
