"""vLLM's way of loading a layer at a time, which also serves its updates of weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

_PROCESSED = "_already_called_process_weights_after_loading"
"""vLLM deletes this attribute when a layer has new weights."""


@contextlib.contextmanager
def loading_lazily(layer: Any) -> Iterator[None]:
    """Weights made in here take memory only from when all have arrived until they are packed."""
    with torch.device("meta"):
        yield
    initialize_online_processing(layer)


def take_new_weights(layer: Any) -> bool:
    """Whether the layer has any. vLLM asks to process each layer twice as it loads a model."""
    is_new = not hasattr(layer, _PROCESSED)
    setattr(layer, _PROCESSED, True)
    return is_new
