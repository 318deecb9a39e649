"""A model's config from a GGUF file's metadata.

transformers' table of settings leaves out some that change the results, such as the scaling of
rotary embeddings. So an architecture is read only if it has a row here, and a setting that nothing
reads is refused.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..folder import CheckpointError
from ..transformers_internals import GGUF_SETTINGS
from .header import Header

ROPE_FACTORS = "rope_freqs.weight"

_FURTHER_SETTINGS = {
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_Entries = dict[str, Any]


def _llama(entries: _Entries, header: Header) -> _Entries:
    return {"attention_bias": "blk.0.attn_q.bias" in header.entries}


def _gemma(largest_depth: int) -> Callable[[_Entries, Header], _Entries]:
    """No file holds the scale of the scores. llama.cpp knows the one exception by its depth."""

    def settings(entries: _Entries, _: Header) -> _Entries:
        by_width = entries["hidden_size"] // entries["num_attention_heads"]
        is_largest = entries["num_hidden_layers"] == largest_depth
        return {"query_pre_attn_scalar": by_width if is_largest else entries["head_dim"]}

    return settings


def _phi3(entries: _Entries, _: Header) -> _Entries:
    return {"sliding_window": entries.get("sliding_window") or None}


ARCHITECTURES: dict[str, tuple[str, str, Callable[[_Entries, Header], _Entries]]] = {
    "llama": ("llama", "LlamaForCausalLM", _llama),
    "qwen2": ("qwen2", "Qwen2ForCausalLM", lambda *_: {}),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", lambda *_: {}),
    "qwen2moe": ("qwen2_moe", "Qwen2MoeForCausalLM", lambda *_: {}),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM", lambda *_: {"norm_topk_prob": True}),
    "gemma2": ("gemma2", "Gemma2ForCausalLM", _gemma(46)),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM", _gemma(62)),
    "phi3": ("phi3", "Phi3ForCausalLM", _phi3),
}
"""By GGUF's name: transformers' type and class, and the settings that llama.cpp takes as given."""


def config_entries(header: Header, source: Path) -> _Entries:
    name = header.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise CheckpointError(
            f"{source}: architecture {name!r} is not supported; qcompile reads {[*ARCHITECTURES]}"
        )
    model_type, class_name, further = ARCHITECTURES[name]
    prefix = f"{name}."
    left = {k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)}
    table = GGUF_SETTINGS.find()[model_type.removesuffix("_text")] | _FURTHER_SETTINGS
    rotated = left.pop("rope.dimension_count", None)
    entries = {table[key]: left.pop(key) for key in list(left) if table.get(key)}
    try:
        entries.setdefault(
            "head_dim", rotated or entries["hidden_size"] // entries["num_attention_heads"]
        )
        entries.setdefault("num_key_value_heads", entries["num_attention_heads"])
        entries.setdefault("rope_theta", 10000.0)
        entries["vocab_size"] = header.entries["token_embd.weight"].shape[0]
        entries |= _rope_scaling(left) | _special_tokens(header) | further(entries, header)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{source}: the metadata lacks a valid {error}") from None
    left["rope.dimension_count"] = rotated or entries["head_dim"]
    for key, value in left.items():
        if not _is_as_usual(key, value, entries):
            raise CheckpointError(f"{source}: {prefix}{key}={value!r} is not supported")
    is_tied = "output.weight" not in header.entries
    return entries | {
        "model_type": model_type, "architectures": [class_name], "tie_word_embeddings": is_tied,
    }  # fmt: skip


def _is_as_usual(key: str, value: Any, entries: _Entries) -> bool:
    """Whether a setting says what transformers' model does anyway, or has no bearing on it."""
    usual = {
        "rope.dimension_count": entries["head_dim"],
        "attention.value_length": entries["head_dim"],
        "attention.causal": True,
        "expert_count": 0,
        "expert_used_count": 0,
    }
    is_idle = key in (
        "pooling_type",
        "rope.scaling.finetuned",
        "rope.scaling.original_context_length",
    )
    return is_idle or (key in usual and value == usual[key])


def _rope_scaling(left: dict[str, Any]) -> _Entries:
    """Takes what it reads from `left`. Without a type, llama.cpp scales linearly."""
    kind = left.get("rope.scaling.type", "linear" if "rope.scaling.factor" in left else "none")
    if kind not in ("none", "linear", "yarn"):
        return {}
    left.pop("rope.scaling.type", None)
    scaling = {"rope_type": kind, "factor": left.pop("rope.scaling.factor", 1.0)}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = left["rope.scaling.original_context_length"]
    return {} if kind == "none" else {"rope_scaling": scaling}


def _special_tokens(header: Header) -> _Entries:
    def token(name: str) -> Any:
        return header.metadata.get(f"tokenizer.ggml.{name}_token_id")

    ends = list(dict.fromkeys(x for x in map(token, ("eos", "eot", "eom")) if x is not None))
    eos = ends if len(ends) > 1 else token("eos")
    return {"bos_token_id": token("bos"), "eos_token_id": eos, "pad_token_id": token("padding")}


def llama3_scaling(factors: Tensor, entries: _Entries) -> _Entries | None:
    """The settings that give a file's factor for each frequency, if they are Llama 3's."""
    low, high, length, factor = 1.0, 4.0, 8192, float(factors.max())
    exponents = torch.arange(0, entries["head_dim"], 2) / entries["head_dim"]
    turns = length / (2 * math.pi * entries["rope_theta"] ** exponents)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    expected = 1 / ((1 - kept) / factor + kept)
    if factors.shape != expected.shape or not torch.allclose(factors.float(), expected, rtol=1e-4):
        return None
    return {
        "rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }  # fmt: skip
