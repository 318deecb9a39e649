"""Makes fake tensors by copying. Building one from symbolic sizes takes twenty times as long."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx import Node

from .outlines import example, leaves


def example_for(original: Node, move: Callable[[Node], Node]) -> Any:
    """For a copy on moved inputs: laid out as the original's, and sharing memory as that does."""
    pairs = [
        pair
        for x in original.all_input_nodes
        for pair in zip(leaves(example(x)), leaves(example(move(x))), strict=True)
        if isinstance(pair[0], FakeTensor)
    ]

    def renewed(value: Any) -> Any:
        if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            parts = list(map(renewed, value))
            return getattr(value, "_make", type(value))(parts)
        if not isinstance(value, FakeTensor):
            return value
        same = next((new for old, new in pairs if old is value), None)
        if same is None:
            memory = value.untyped_storage()
            base = next((new for old, new in pairs if old.untyped_storage() is memory), None)
            pairs.append(
                (value, same := _clone(value) if base is None else _view(base, *_place(value)))
            )
        return same

    return renewed(example(original))


def _place(x: Any) -> tuple[Any, Any, Any]:
    return x.shape, x.stride(), x.storage_offset()


def _clone(model: FakeTensor) -> FakeTensor:
    with in_kernel_invocation_manager(model.fake_mode), torch.no_grad():
        plain = torch._lazy_clone(model).detach()
    return FakeTensor(model.fake_mode, plain, model.fake_device)


def _view(base: FakeTensor, shape: Any, strides: Any, offset: Any) -> FakeTensor:
    with in_kernel_invocation_manager(base.fake_mode), torch.no_grad():
        plain = base.as_strided(shape, strides, offset).detach()
    return FakeTensor(base.fake_mode, plain, base.fake_device)


def copy_known_results(mode: Any) -> None:
    """For the operators whose results a fake mode has in its cache, and would build anew."""
    build, models = mode._get_output_tensor_from_cache_entry, dict[Any, FakeTensor]()

    def result(state: Any, entry: Any, key: Any, operator: Any, args: Any) -> Any:
        known = entry.metadata
        if known is None or known.is_conj or known.is_neg or known.requires_grad:
            return build(state, entry, key, operator, args)

        def size(x: Any) -> Any:
            return x if isinstance(x, int) else x.extract(key, state.shape_env)

        shape, strides = (list(map(size, sizes)) for sizes in (known.shape, known.stride))
        if entry.view_idx is not None:
            base = args[entry.view_idx]
            if base.dtype is not known.dtype or base.is_conj() or base.is_neg():
                return build(state, entry, key, operator, args)
            return _view(base, shape, strides, size(known.storage_offset))
        sizes = (x if isinstance(x, int) else x.node.expr for x in (*shape, *strides))
        if (kind := (known.dtype, known.device, known.layout, *sizes)) not in models:
            models[kind] = build(state, entry, key, operator, args)
        return _clone(models[kind])

    mode._get_output_tensor_from_cache_entry = result


def keeps_dtypes(node: Node) -> bool:
    """False for a view that reads its argument's bytes as another type."""
    given = [x for source in node.all_input_nodes for x in leaves(example(source))]
    return all(
        x.layout is torch.strided
        and y.layout is torch.strided
        and (x.dtype is y.dtype or x.untyped_storage() is not y.untyped_storage())
        for x in leaves(example(node))
        for y in given
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
    )
