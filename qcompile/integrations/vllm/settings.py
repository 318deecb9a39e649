"""The options of one engine. vLLM makes them once, and sends them to its workers."""

import importlib.metadata
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

from ...checkpoints.settings import METHOD as METHOD
from ...checkpoints.settings import WEIGHTS_KEY
from ...config import Config
from ...kernels.interface import FLOATS, digest

logger = init_logger("vllm.qcompile")

_FLAGS = {
    "kv_cache_dtype": "--kv-cache-dtype",
    "max_model_len": "--max-model-len",
    "max_num_batched_tokens": "--max-num-batched-tokens",
}
"""The options whose work is vLLM's."""


class Settings(QuantizationConfig):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        if not current_platform.is_cpu():
            raise ValueError(
                "qcompile's vLLM plugin has kernels only for CPUs, and vLLM runs on "
                f"{current_platform.device_type or 'no known device'} here; install vLLM's CPU "
                "build, or choose another quantization"
            )
        self.config = Config(**options).for_device("cpu")
        self.is_saved = False
        """Whether qcompile saved the model."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Settings":
        return cls(**{k: v for k, v in config.items() if k not in ("quant_method", WEIGHTS_KEY)})

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Takes a saved model's options, and puts all that decides the graph in the cache key."""
        from ...kernels.selection import check_kernel_names
        from .loading import open_saved
        from .packing import KERNELS, describe_device

        layers = None
        if (saved := open_saved(model_name, revision)) is not None:
            self.config, self.is_saved = Config(**saved.options).for_device("cpu"), True
            layers = saved.reader.settings["layers"]
        check_kernel_names(self.config, KERNELS)
        for option, flag in _FLAGS.items():
            if getattr(self.config, option) not in (None, "auto"):
                logger.warning("qcompile's %s has no effect inside vLLM; use %s", option, flag)
        kernels = [kernel.config_hash for kernel in KERNELS]
        machine = describe_device(self.config).instruction_sets
        version = importlib.metadata.version("qcompile")
        # vLLM's key covers the model's config, and only the name of a quantization method.
        for part in (hf_config, hf_config.get_text_config()):
            part.qcompile_hash = digest([version, repr(self.config), kernels, machine, layers])

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from .methods import method_for

        return method_for(layer, prefix, self)

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOATS)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
