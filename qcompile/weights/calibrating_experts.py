"""GPTQ for an MoE's stacked experts, each on the tokens that are routed to it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import gptq, packing, rounding
from ..formats.format import Layout, Quantized
from .calibrated import Calibration
from .experts import activate, stack_names
from .watch import content_hash


def calibrate_experts(
    experts: Any, layouts: Mapping[str, Layout], calls: Sequence[Sequence[Tensor]]
) -> dict[str, tuple[Calibration, Tensor]]:
    """By the stacks that `layouts` names: the bits, and the parameter as it will be served.

    A call is the module's hidden states and its experts for each token. One expert's Hessian is
    kept at a time, since those of all would outweigh the model.
    """
    hidden, chosen = (torch.cat([call[i].flatten(0, -2) for call in calls]) for i in (0, 1))
    names = stack_names(experts)
    served = {name: getattr(experts, name).detach().clone() for name in names}
    bits: dict[str, list[Tensor]] = {name: [] for name in layouts}
    for expert in range(len(served[names[0]])):
        exact = disturbed = hidden[(chosen == expert).any(-1)].to(served[names[0]].dtype)
        for name in names:
            matrix = served[name][expert].T if experts.is_transposed else served[name][expert]
            bias = getattr(experts, f"{name}_bias")[expert] if experts.has_bias else 0
            result = exact @ matrix.T + bias
            if name in layouts:
                quantized = _round(matrix, layouts[name], disturbed, exact)
                bits[name].append(packing.pack(quantized))
                matrix.copy_(rounding.dequantize(quantized))
            if name == names[0]:
                exact = activate(experts, result)
                disturbed = activate(experts, disturbed @ matrix.T + bias)
    contents = {name: content_hash(getattr(experts, name).detach()) for name in layouts}
    return {
        name: (Calibration(torch.stack(bits[name]), layout, contents[name]), served[name])
        for name, layout in layouts.items()
    }


def _round(matrix: Tensor, layout: Layout, disturbed: Tensor, exact: Tensor) -> Quantized:
    if len(exact) == 0:
        return rounding.quantize(matrix, layout.format)
    if not disturbed.isfinite().all():
        raise ValueError("the batches give an MoE's experts an input that is not finite")
    moments = gptq.Moments()
    moments.add(disturbed, exact)
    return gptq.quantize(matrix, moments, layout.format)
