"""How many tokens of a long prompt one step takes."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..config import Config
from ..kernels.roofline import token_budget


def step_budget(config: Config, device: torch.device) -> int:
    return config.max_num_batched_tokens or token_budget(device)


def multimodal_items(ids: Tensor, model_config: Any) -> list[range]:
    """The runs of placeholder tokens, in any sequence, that each stand for an image or a sound."""
    kinds = (
        getattr(model_config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")
    )
    inside = torch.isin(ids, ids.new_tensor([kind for kind in kinds if kind is not None]))
    edges = torch.nn.functional.pad(inside, (1, 1)).diff().nonzero()[:, 1]
    return [range(first, end) for first, end in edges.view(-1, 2).tolist()]


def chunk_size(budget: int, items: list[range]) -> int:
    """The largest size within the budget that cuts no item, or else the smallest such size."""
    largest = max(map(len, items), default=1)
    sizes = itertools.chain(range(budget, largest - 1, -1), itertools.count(max(budget, largest)))
    return next(size for size in sizes if all(i[0] // size == i[-1] // size for i in items))
