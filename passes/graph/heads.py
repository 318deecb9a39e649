"""Between a graph's [batch, heads, tokens, size] tensors and the token-major canonical nodes."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from .editing import emit, erase_unused, replace, sole_user
from .spellings import call, viewed
from .values import (
    all_equal,
    example,
    has_strides,
    is_contiguous,
    is_token_major,
    shape,
    strides,
)


def transposed(node: Any, a: int, b: int) -> Node | None:
    """The tensor that `node` is a view of with two dimensions swapped."""
    source = viewed(node) if call(node).name == "transpose" else None
    if source is None:
        return None
    sizes, steps = list(shape(source)), list(strides(source))
    for values in (sizes, steps):
        values[a], values[b] = values[b], values[a]
    return source if all_equal(shape(node), sizes) and has_strides(node, steps) else None


def token_major_source(node: Any) -> tuple[Node, list[Node]] | None:
    """Looks back through what `put_token_major` adds, giving the source and the nodes passed."""
    passed = [node]
    if call(node).name == "copy":
        passed.append(call(node).args[0])
    source = transposed(passed[-1], 1, 2) if len(shape(passed[-1])) == 4 else None
    return None if source is None else (source, passed)


def put_token_major(old: Node, target: Callable[..., Any], *args: Any) -> Node | None:
    """Replaces `old` with a call that returns [batch, tokens, heads, size], keeping its layout."""
    value = example(old)
    if len(shape(old)) == 3:
        if not is_contiguous(old):
            return None
        new = emit(old, target, *args, value=value.unsqueeze(2))
        replace(old, emit(old, "squeeze", new, 2, value=value))
        return new
    if is_token_major(old):
        new = emit(old, target, *args, value=value.transpose(1, 2))
        replace(old, emit(old, "transpose", new, 1, 2, value=value))
        return new
    if not is_contiguous(old):
        return None

    batch, heads, tokens, size = value.shape
    new = emit(old, target, *args, value=value.new_empty(batch, tokens, heads, size))
    back = sole_user(old)
    merge = sole_user(back) if back is not None and transposed(back, 1, 2) is old else None
    # The usual `.transpose(1, 2).reshape(...)` copies, and asks for exactly the new node's layout.
    if (
        back is not None
        and call(merge).name in ("reshape", "copy")
        and merge is not None
        and is_contiguous(merge)
    ):
        # The new node takes over the copy's example, so that the copy becomes a view of it.
        new.meta["example_value"] = example(merge).view(batch, tokens, heads, size)
        merge.replace_input_with(back, new)
        erase_unused([back])
    else:
        replace(old, emit(old, "contiguous", emit(old, "transpose", new, 1, 2), value=value))
    return new
