"""A transformers model by name, inputs to try it on, and how far a result is from float."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from ..config import Config
from ..messages import require

require("transformers", "loading a model by name")
import transformers  # noqa: E402


def load_model(name: str) -> Any:
    """In float32, with its language-model head if it generates text and else without a head."""
    transformers.logging.disable_progress_bar()
    path = Path(name).expanduser()
    name = str(path) if path.exists() else name
    config = transformers.AutoConfig.from_pretrained(name)
    declared: Any = getattr(
        transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel
    )
    generates = declared is not transformers.AutoModel and declared.can_generate()
    verbosity = transformers.logging.get_verbosity()
    # Leaving a head out is on purpose, so its report of unused weights would mislead.
    transformers.logging.set_verbosity_error()
    try:
        return (
            (declared if generates else transformers.AutoModel)
            .from_pretrained(name, dtype=torch.float32)
            .eval()
        )
    finally:
        transformers.logging.set_verbosity(verbosity)


def prose() -> str:
    """The language reference that ships with Python."""
    return " ".join(" ".join(topics.values()).split())


def sample_tokens(model: Any, batch: int, length: int, text: Path | None = None) -> Tensor:
    words = text.read_text("utf-8-sig") if text else prose()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    ids = tokenizer(words[: 20 * batch * length], add_special_tokens=False, verbose=False).input_ids
    if not ids:
        raise ValueError(f"{text} has no text")
    # Encoders expect the special tokens that their tokenizer puts around a sequence.
    special = tokenizer("").input_ids
    head, tail = (
        (special[:1], special[1:])
        if len(special) > 1 or not model.config.is_encoder_decoder
        else ([], special)
    )
    inner = max(length - len(special), 0)
    ids = ids * math.ceil(batch * length / len(ids))
    return torch.tensor(
        [[*head, *ids[i * inner : (i + 1) * inner], *tail][:length] for i in range(batch)]
    )


def _texture(*shape: int) -> Tensor:
    """Noise whose spectrum falls off as that of photographs does."""
    noise = torch.fft.fft2(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    frequency = torch.hypot(torch.fft.fftfreq(shape[-2])[:, None], torch.fft.fftfreq(shape[-1]))
    image: Tensor = torch.fft.ifft2(noise / frequency.clamp_min(1 / shape[-1])).real
    return (image / image.std() / 2).clamp(-1, 1)


def sample_inputs(model: Any, batch: int, length: int, text: Path | None = None) -> dict[str, Any]:
    config, kind = model.config, model.main_input_name
    inputs: dict[str, Any] = {"use_cache": False} if model.can_generate() else {}
    if kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        inputs[kind] = _texture(batch, getattr(config, "num_channels", 3), size, size)
    elif kind == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[kind] = _texture(batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif kind == "input_ids":
        if length > (limit := getattr(config, "max_position_embeddings", length)):
            raise ValueError(f"--length {length} is over this model's limit of {limit} tokens")
        inputs[kind] = sample_tokens(model, batch, length, text)
    else:
        raise ValueError(
            f"there is no sample input for a model that takes {kind}; use the Python interface"
        )
    if config.is_encoder_decoder:
        start = torch.full((batch, 1), config.decoder_start_token_id)
        inputs["decoder_input_ids"] = torch.cat(
            [start, sample_tokens(model, batch, length, text)[:, :-1]], 1
        )
    return inputs


def trial(arguments: argparse.Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """The model that a command names, its compiled wrapper, and inputs for both."""
    options = dict(arguments.option)
    # A wrong option should not wait for a download.
    Config(**options)
    model = load_model(arguments.model)
    inputs = sample_inputs(model, arguments.batch, arguments.length, arguments.text)
    return model, torch.compile(model, backend="qcompile", options=options), inputs


def error_of(model: Any, result: Tensor, expected: Tensor) -> tuple[str, float]:
    """The KL divergence of the next token if the model generates, else the relative L2 error."""
    result, expected = result.float(), expected.float()
    if not model.can_generate():
        return "relative L2", float((result - expected).norm() / expected.norm())
    p, q = expected.log_softmax(-1), result.log_softmax(-1)
    return "KL", float((p.exp() * (p - q)).sum(-1).mean())
