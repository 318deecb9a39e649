"""Module paths for weights, found by identity, and the `skip` globs that match them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ..parsing import nearest
from .store import model_tensors

_LOOKUP_TABLES = (nn.Embedding, nn.EmbeddingBag)


def holder(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def is_lookup_table(model: nn.Module, name: str) -> bool:
    return isinstance(holder(model, name), _LOOKUP_TABLES)


def tensor_names(model: nn.Module) -> dict[int, list[str]]:
    """Each tensor's names by its id. A tied weight goes by its layer before its embedding."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, tensor in model_tensors(model):
        names[id(tensor)].append(name)
    for aliases in names.values():
        if len(aliases) > 1:
            aliases[:] = [name for name in aliases if not is_lookup_table(model, name)] or aliases
    return dict(names)


def site_name(kind: str, weight_name: str) -> str:
    """A layer is named for the module that holds its weight, and attention for the one above."""
    layer = re.sub(r"(^|\.)(weight|parametrizations\.weight\.original\d*)$", "", weight_name)
    return layer.rpartition(".")[0] if kind == "attention" else layer


def matches(path: str, glob: str) -> bool:
    """A glob that matches a module covers all that is inside it."""
    return fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")


def is_skipped(kind: str, weight_names: Iterable[str], globs: Iterable[str]) -> bool:
    paths = [site_name(kind, name) if kind == "attention" else name for name in weight_names]
    return any(matches(path, glob) for glob in globs for path in paths)


def is_output_layer(model: nn.Module | None, weight: Tensor, weight_names: Iterable[str]) -> bool:
    """By what a transformers model says of itself, or else by the usual name."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    return getattr(declared, "weight", None) is weight or any(
        name.split(".")[-2:] == ["lm_head", "weight"] for name in weight_names
    )


def unmatched(model: nn.Module, globs: Iterable[str]) -> list[str]:
    paths = [name for name, _ in model_tensors(model)]
    return [glob for glob in globs if not any(matches(path, glob) for path in paths)]


def is_convolution(model: nn.Module, name: str, tensor: Tensor) -> bool:
    name = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name)
    if tensor.dim() == 3:
        return hasattr(holder(model, name), "kernel_size")
    return tensor.dim() > 3 and (len(tensor) > 1 or hasattr(holder(model, name), "kernel_size"))


def is_weight_matrix(model: nn.Module, name: str, tensor: Tensor) -> bool:
    """Whether coverage counts it: a matrix, a stack of them or a convolution's, but no table."""
    if not isinstance(tensor, nn.Parameter) or is_lookup_table(model, name):
        return False
    is_stack = tensor.dim() == 3 and min(tensor.shape) > 1
    return tensor.dim() == 2 or is_stack or is_convolution(model, name, tensor)


def warn_of_unmatched(model: nn.Module, globs: Iterable[str]) -> None:
    for glob in unmatched(model, globs):
        hint = nearest(glob, dict(model.named_modules()))
        warnings.warn(f'skip="{glob}" matches no module{hint}', stacklevel=1)
