"""The loop, and the calls that it leaves to transformers'."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ...kernels.cpu import native
from .. import transformers_internals as internals
from ..cache import KVCache, own_cache
from ..origins import is_from_a_library
from ..transformers_internals import CACHE
from .guessing import Guesser
from .inputs import growing_names
from .passes import Passes
from .search import Search, pads_finished_rows

_OPTIONS = {"do_sample", "max_length", "output_logits", "output_scores", "return_dict_in_generate"}
"""Of those that transformers' loop reads, the ones that this loop has too."""


def why_not_for(model: Any, settings: Any) -> str | None:
    """What can be told before `generate()` starts its loop."""
    if reason := internals.lacking(internals.FOR_LOOP):
        return reason
    if (mode := settings.get_generation_mode().value) not in ("greedy_search", "sample"):
        return f"the mode is {mode}"
    for part in internals.LOOP_PARTS:
        name = part.path.rpartition(".")[2]
        method = getattr(getattr(model, name), "__func__", None)
        if not (internals.is_stock(part, method) and is_from_a_library(method)):
            return f"{type(model).__name__} has its own {name}"
    if unknown := internals.options_of_loop(settings) - _OPTIONS:
        return f"the call sets {min(unknown)}"
    if model.device.type != "cpu":
        return f"the model is on {model.device.type}"
    return native.describe_cpu(None).native_error


def why_not_on(
    model: Any, ids: Tensor, processors: Any, criteria: Any, settings: Any, kwargs: dict[str, Any]
) -> str | None:
    if not kwargs.get("use_cache") or not isinstance(own_cache(kwargs.get(CACHE)), KVCache):
        return "the call has no paged cache"
    if not (type(ids) is Tensor and ids.is_cpu and ids.dim() == 2 and len(ids)):
        return "the tokens are no matrix on the CPU"
    if (type(processors), type(criteria)) != (LogitsProcessorList, StoppingCriteriaList):
        return "the processors or the criteria are in a list of their own kind"
    if pads_finished_rows(criteria) and internals.pad_token(settings) is None:
        return "the call has no padding token"
    later = internals.after_one_token(model, {}, kwargs)
    later |= model.prepare_inputs_for_generation(ids[:, -1:], **later)
    for name, value in later.items():
        if value is not kwargs.get(name) and name not in growing_names(model.config):
            return f"{name} grows with the text"
    return None


def decode(search: Search, passes: Passes, guesser: Guesser | None, chosen: list[int]) -> None:
    """`chosen` has the token that the prompt gave for each row."""
    may_drop = search.pad_token is not None
    while not search.is_over:
        if may_drop and search.finished and not search.finished.isdisjoint(search.rows):
            may_drop = not search.shows_scores and passes.can_drop_rows()
            if may_drop:
                passes.keep_rows(places := search.drop_finished_rows())
                chosen = [chosen[place] for place in places]
        if guesser is not None and not chosen[1:]:
            chosen = guesser.take(chosen[0])
        else:
            passes.can_replay()
            chosen = search.extend(passes.run(torch.tensor(chosen, device="cpu")[:, None]), 0)
