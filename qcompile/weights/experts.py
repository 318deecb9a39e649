"""An MoE's experts as transformers' experts interface describes them, in float or packed.

Such a module has two stacks of matrices, with a gate or an activation between them. Its attributes
say all that it computes, so any registered implementation may run it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .layers import QuantizedStack

_INTERFACE = ("config", "num_experts", "has_gate", "has_bias", "is_transposed", "_apply_gate")


def stack_names(module: Any) -> tuple[str, ...]:
    """The attributes that hold the first and the second stack. Empty for any other module."""
    if not all(hasattr(module, name) for name in _INTERFACE):
        return ()
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return names if all(_is_stack(getattr(module, name, None)) for name in names) else ()


def _is_stack(member: object) -> bool:
    is_float = isinstance(member, nn.Parameter) and member.is_floating_point()
    return isinstance(member, QuantizedStack) or (is_float and member.dim() == 3)  # type: ignore[attr-defined]


def activate(experts: Any, rows: Tensor) -> Tensor:
    """What lies between the two products."""
    result: Tensor = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return result


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Sorts the tokens by expert, so that each stack is one grouped product."""
    tokens, top_k = top_k_index.shape
    chosen, order = torch.sort(top_k_index.reshape(-1))
    # A CPU counts only floats, and a deterministic GPU only integers.
    values = chosen.float() if chosen.device.type == "cpu" else chosen.int()
    counts = torch.histc(values, bins=experts.num_experts, min=0, max=experts.num_experts - 1)
    ends = torch.cumsum(counts, dim=0, dtype=torch.int32)

    first = "gate_up_proj" if experts.has_gate else "up_proj"
    rows = _project(experts, first, hidden_states[order // top_k], ends, chosen)
    rows = _project(experts, "down_proj", activate(experts, rows), ends, chosen)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, chosen)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, rows.shape[1])
    return (by_token * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor, chosen: Tensor) -> Tensor:
    stack = getattr(experts, name)
    if isinstance(stack, QuantizedStack):
        y: Tensor = stack(rows.to(stack.like.dtype), ends)
    else:
        matrices = stack if experts.is_transposed else stack.mT
        y = torch.ops.transformers.grouped_mm_fallback(rows.to(stack.dtype), matrices, ends)
    return y + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else y
