"""The HTTP process's side of the engine."""

from typing import Any

from transformers.cli.serving.model_manager import EngineClient, ModelManager
from transformers.cli.serving.utils import canonical_model_id, get_response_template

from .joining import JoiningQueue
from .settings import checked
from .stops import StoppingQueue, before_stop


class _Client(EngineClient):
    def _checked(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        prompt = inputs["input_ids"]
        limit = self.generation_state.context_length(self.model_config)
        settings: dict[str, Any] = checked(
            given,
            prompt if isinstance(prompt, list) else prompt[0].tolist(),
            limit,
            self.model_config.get_text_config().vocab_size,
        )
        # The handler tells by this whether an answer ended for its length.
        given["max_new_tokens"] = settings["max_new_tokens"]
        return settings

    async def generate_non_streaming(self, inputs: Any, generation_kwargs: Any) -> Any:
        settings = self._checked(inputs, generation_kwargs)
        text, prompt_length, tokens = await super().generate_non_streaming(inputs, settings)
        stops = settings.get("stop_strings", [])
        if (kept := before_stop(text, stops)) != text:
            generation_kwargs["max_new_tokens"] = None
            if get_response_template(self.processor, self.model_config) is not None:
                # The handler then parses the tokens, and not the text.
                tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)
                marked = before_stop(tokenizer.decode(tokens), stops)
                tokens = tokenizer.encode(marked, add_special_tokens=False)
        return kept, prompt_length, tokens

    def generate_streaming(
        self, inputs: Any, generation_kwargs: Any, response_parser: Any = None
    ) -> Any:
        settings = self._checked(inputs, generation_kwargs)
        queue, detokenizer = super().generate_streaming(inputs, settings, response_parser)
        joining, stops = JoiningQueue(queue), settings.get("stop_strings")
        vars(detokenizer)["_queue"] = StoppingQueue(joining, stops) if stops else joining
        return queue, detokenizer


class OneModel(ModelManager):
    """Has the model of the command line, and refuses a request for any other."""

    def preload_engine(self, force_model: str, engine_connection: Any) -> None:
        model_id = canonical_model_id(force_model)
        self.engines[model_id] = engine = _Client(model_id, self.loader, self.generation_state)
        # It raises for a limit that is over the model's own, which should not wait for the model.
        self.generation_state.context_length(engine.model_config)
        try:
            engine.start()
        except RuntimeError as error:
            raise ValueError(f"cannot serve {force_model}: {error}") from error
