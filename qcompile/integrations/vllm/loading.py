"""Lets vLLM's default loader read a folder that qcompile saved."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from vllm.transformers_utils.repo_utils import file_or_path_exists

from ...checkpoints.files import OWN_WEIGHTS, index_of
from ...checkpoints.hub import Source
from ...checkpoints.settings import METHOD
from .packing import Packer

if TYPE_CHECKING:
    from ...checkpoints.as_floats import SavedModel


def open_saved(
    name: str, revision: str | None, cache_dir: str | None = None
) -> "SavedModel | None":
    """None for any other checkpoint."""
    files = OWN_WEIGHTS, index_of(OWN_WEIGHTS)
    if not any(file_or_path_exists(name, file, revision) for file in files):
        return None
    from ...checkpoints.as_floats import SavedModel

    return SavedModel(Source(name, revision, cache_dir=cache_dir))


def read_saved_models() -> None:
    """A loader of our own would need a flag, since a quantization method cannot choose one."""
    from vllm.model_executor.model_loader import DefaultModelLoader

    original = DefaultModelLoader.get_all_weights

    @functools.wraps(original)
    def get_all_weights(loader: Any, config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        place = config.model, config.revision, loader.load_config.download_dir
        if config.quantization != METHOD or (saved := open_saved(*place)) is None:
            yield from original(loader, config, model)
            return
        for layer in model.modules():
            packer = getattr(getattr(layer, "quant_method", None), "packer", None)
            if isinstance(packer, Packer):
                packer.saved = saved
        yield from saved.floats(config.dtype)

    DefaultModelLoader.get_all_weights = get_all_weights
