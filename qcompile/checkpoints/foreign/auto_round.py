"""auto-round's own checkpoints, which are packed as GPTQ's or AWQ's, with settings by layer."""

from typing import Any, ClassVar

from ...formats.format import Quantized
from ..reader import Reader
from .awq import Awq
from .gptq import Gptq

_PACKINGS: dict[str, tuple[type[Reader], dict[str, str]]] = {
    "auto_round:auto_gptq": (Gptq, {"checkpoint_format": "gptq"}),
    "auto_round:gptqmodel": (Gptq, {"checkpoint_format": "gptq_v2"}),
    "auto_round": (Gptq, {"checkpoint_format": "gptq_v2"}),
    "auto_round:auto_awq": (Awq, {}),
}


class AutoRound(Reader):
    markers: ClassVar = {".qweight": ".weight"}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Early releases named it the backend.
        backend = self.settings.get("backend")
        default = backend if backend in list(_PACKINGS) else "auto_round:auto_gptq"
        self.packing = self.setting(self.settings, "packing_format", default, *_PACKINGS)
        self.setting(self.settings, "rotation_config", None, None, {})
        self.default = self._reader({})
        by_layer = self.section(self.settings, "extra_config")
        overrides = {name: self.section(by_layer, name) for name in by_layer}
        # A layer of 16 bits stays in float, and has no codes to read.
        self.readers = {
            n: self._reader(x) for n, x in overrides.items() if x.get("bits") not in (16, 32)
        }
        self.patterns = {name: self.pattern(name) for name in self.readers}

    def _reader(self, override: dict[str, Any]) -> Reader:
        settings, (reader, layout) = self.settings | override, _PACKINGS[self.packing]
        self.setting(settings, "data_type", "int", "int", "int_sym", "int_asym")
        scheme = {name: settings[name] for name in ("bits", "group_size") if name in settings}
        return reader(scheme | layout, self.source)

    def _for(self, layer: str) -> Reader:
        """A layer's own name decides before a pattern."""
        matching = (name for name, pattern in self.patterns.items() if pattern.search(layer))
        name = layer if layer in self.readers else next(filter(self._is_pattern, matching), "")
        return self.readers.get(name, self.default).on(self.tensors)

    def _is_pattern(self, name: str) -> bool:
        return f"{name}.qweight" not in self.tensors

    def features(self, layer: str) -> tuple[int, ...]:
        return self._for(layer).features(layer)

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        return self._for(layer).read(layer, outputs, inputs)
