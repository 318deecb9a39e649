"""What runs in the model's process."""

import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from tqdm import tqdm
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner, parse_model_id

from ...checkpoints.loading import load
from ...config import Config
from ...serving.batching.packing import why_not_packed
from ...serving.batching.scheduler_internals import PackedManager
from .choosing import RequestChooser

_logger = transformers.logging.get_logger("transformers.cli.serving.qcompile")

_BYTES_KEPT_READY = 128 << 20
"""Of the cache. Finished requests leave their pages for sharing, so new ones get fresh memory."""


class Loader(model_manager.ModelLoader):
    """Loads one model, whatever it is asked for. Both processes have a copy."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__(device="cpu")
        Config(**options)
        path = Path(name).expanduser()
        if path.is_file():
            name = f"{path.parent}:{path.name}"
        self._name, self._options = str(path) if path.is_dir() else name, options

    def load_config(self, model_id: str) -> Any:
        config, generation_config = super().load_config(self._name)
        if not generation_config.do_sample:
            # So that a temperature shows that a client wants to sample.
            generation_config.do_sample = generation_config.temperature = None
        return config, generation_config

    def load_processor(self, model_id: str) -> Any:
        return super().load_processor(self._name)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        # The engine's loop makes its runner by this name. No other code runs in this process.
        vars(model_manager)["CBGenerateRunner"] = _text_runner
        warnings.filterwarnings("ignore", "max_model_len is not set")
        # tqdm's own lock is a semaphore, which this process would leak when it is terminated.
        tqdm.set_lock(threading.RLock())
        name, revision, gguf_file = parse_model_id(self._name)
        model = load(name, revision=revision, gguf_file=gguf_file, **self._options)
        if not model.can_generate():
            raise ValueError(f"{self._name} is a {type(model).__name__}, which generates no text")
        model.generate(**_sample_inputs(model), max_new_tokens=3, min_new_tokens=3)
        return model, self.load_processor(model_id)


def _sample_inputs(model: Any) -> dict[str, Any]:
    config = model.config
    if model.main_input_name == "input_features":
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        return {"input_features": torch.zeros(shape, dtype=model.dtype)}
    ids = torch.tensor([[1, 2, 3]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _text_runner(model: Any, tokenizer: Any, send: Callable[..., Any], *_: Any) -> Any:
    if (reason := why_not_packed(model)) is None:
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        manager = model.init_continuous_batching(greedy)
        if isinstance(manager, PackedManager):
            return _BatchingRunner(model, tokenizer, send, manager)
        reason = "the model cannot run on pages"
    _logger.warning("qcompile: requests will run one at a time, because %s", reason)
    return _SequentialRunner(model, tokenizer, send)


class _SequentialRunner(GenerateRunner):
    def generate(self, request_id: int, inputs: dict[str, Any], *rest: Any) -> None:
        tensors = {name: torch.tensor([values]) for name, values in inputs.items()}
        super().generate(request_id, tensors, *rest)


class _BatchingRunner(CBGenerateRunner):
    """transformers' own follows only a request's length, and some of its ways of sampling."""

    manager: Any

    def __init__(self, model: Any, tokenizer: Any, send: Callable[..., Any], manager: Any) -> None:
        self.manager, manager.bytes_kept_ready = manager, _BYTES_KEPT_READY
        super().__init__(model, tokenizer, send, None)

    def _start_continuous_batching(self, model: Any, *settings: Any) -> Any:
        """transformers would make a manager that applies the model's own processors to all."""
        source: Any = SimpleNamespace(init_continuous_batching=lambda **_: self.manager)
        return super()._start_continuous_batching(source, *settings)

    def generate(
        self, request_id: int, inputs: dict[str, Any], generation_kwargs: Any, stream: bool
    ) -> None:
        chooser = RequestChooser(self.model, self.processor, inputs["input_ids"], generation_kwargs)
        self.manager.choosers[str(request_id)] = chooser
        length = {"max_new_tokens": generation_kwargs["max_new_tokens"]}
        super().generate(request_id, inputs, length, stream)

    def _build_continuous_batching_kwargs(self, generation_kwargs: Any) -> Any:
        return generation_kwargs

    def cancel(self, request_id: int) -> None:
        super().cancel(request_id)
        self.manager.choosers.pop(str(request_id), None)

    def _collect_output(self, output: Any, *results: Any) -> None:
        if output.is_finished():
            chooser = self.manager.choosers.pop(output.request_id, None)
            if chooser is not None and chooser.error is not None:
                output.error = str(chooser.error)
        super()._collect_output(output, *results)
