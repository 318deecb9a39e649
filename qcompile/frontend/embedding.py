"""Lets sentence-transformers' `encode()` skip padding, by tracing only what it reads.

The model's `forward` also returns every token's embedding, and what a graph returns is computed.
`encode()` drops those, unless `output_value` asks for them.
"""

import functools
import inspect
import sys
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..torch_internals.dynamo import forward_hooks
from .forward import CompiledForward

_LIBRARY = "sentence_transformers"
_POOLED = "sentence_embedding"
_POOLED_ONLY = "_qcompile_pooled_only"
"""A keyword, so that Dynamo keeps these calls' graphs apart from those that return everything."""

_encoding: ContextVar[nn.Module | None] = ContextVar("encoding", default=None)
"""The model whose `encode()` is running on this thread, and reads only the pooled embeddings."""


def embeds(module: nn.Module) -> bool:
    """A subclass may read more."""
    return type(module) is getattr(sys.modules.get(_LIBRARY), "SentenceTransformer", None)


_signature = functools.cache(inspect.signature)


class EmbeddingForward(CompiledForward):
    __slots__ = ()

    overrides = (*CompiledForward.overrides, "encode")

    def encode(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _encoding.set(self.module if self._reads_only_pooled(args, kwargs) else None)
        try:
            return self._original("encode")(*args, **kwargs)
        finally:
            _encoding.reset(token)

    def _reads_only_pooled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Also, no code but the library's may see the features, or call the model meanwhile."""
        module, kind = self.module, type(self.module)
        _, *names = _signature(inspect.getattr_static(kind, "encode")).parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        methods = (x for name, x in vars(module).items() if callable(x) and hasattr(kind, name))
        return (
            given.get("output_value", _POOLED) == _POOLED
            and not self.replaced
            and all(map(self._name_of, methods))
            and all(type(x).__module__.startswith(f"{_LIBRARY}.") for x in module.children())
            and not forward_hooks(nn.ModuleList([module]))
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _encoding.get() is self.module and len(args) == 1:
            features, kwargs = self._less_what_is_unread(args[0], kwargs)
            return super().run((features,), kwargs | {_POOLED_ONLY: True})
        return super().run(args, kwargs)

    def _less_what_is_unread(
        self, features: dict[str, Any], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A task or a prompt would otherwise take a graph of its own."""
        model: Any = self.module
        parts = dict(model.named_children())
        if any(type(part).__name__ == "Router" for part in parts.values()):
            return dict(features), kwargs
        taken = {key for part in parts.values() for key in getattr(part, "forward_kwargs", ())}
        taken.update(*(getattr(model, "module_kwargs", None) or {}).values())
        skips_prompt = any(not getattr(part, "include_prompt", True) for part in parts.values())
        return (
            {key: x for key, x in features.items() if skips_prompt or key != "prompt_length"},
            {key: value for key, value in kwargs.items() if key in taken},
        )

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop(_POOLED_ONLY, False):
            return super().as_written(*args, **kwargs)
        # The parts add their results to the dict that they get, which must not be the caller's.
        features = super().as_written(dict(args[0]), **kwargs)
        return {_POOLED: features[_POOLED]} if _POOLED in features else features
