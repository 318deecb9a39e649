"""GPTQ (Frantar et al., 2022): each column's error is made up for in the columns still to come.

The target is the float model's output, not that of the float layer on its already disturbed
input, so a layer also makes up for the layers before it.
"""

import torch
from torch import Tensor

from .affine import Affine
from .conditioning import Conditioning
from .format import Format, Quantized
from .groups import in_groups
from .rotation import rotate
from .rounding import conditioning_for

# The share of the mean variance that is added to each channel's, to trust no sample too far.
_DAMPING = 0.03
_BLOCK_SIZE = 64
_SHARES = 1, 0.96, 0.92, 0.88, 0.84


class Moments:
    """A layer's input in the quantized model, times itself (the Hessian) and times float's."""

    def __init__(self) -> None:
        self.hessian: Tensor | float = 0.0
        self.cross: Tensor | float = 0.0

    def add(self, disturbed: Tensor, exact: Tensor) -> None:
        disturbed, exact = (x.reshape(-1, x.shape[-1]).float() for x in (disturbed, exact))
        # A few tokens are a thousand times the rest, and would leave them no say.
        norms = exact.norm(dim=1, keepdim=True)
        shares = (3 * norms.median() / norms).nan_to_num(1).clamp(1e-3, 1)
        disturbed, exact = disturbed * shares, exact * shares
        self.hessian = disturbed.T @ disturbed + self.hessian
        self.cross = exact.T @ disturbed + self.cross


def _in_code_basis(moments: Tensor | float, conditioning: Conditioning | None) -> Tensor:
    assert isinstance(moments, Tensor)
    for _ in range(2):
        moments = rotate(moments if conditioning is None else conditioning.split(moments)[0]).T
    return moments.double()


def supports(format: Format) -> bool:
    return format.rotated and isinstance(format.code_type, Affine)


def quantize(weight: Tensor, moments: Moments, format: Format) -> Quantized:
    """For a format that `supports` accepts."""
    affine = format.code_type
    assert isinstance(affine, Affine)
    if (conditioning := conditioning_for(weight, format)) is not None:
        weight = conditioning.remainder(weight)
    hessian, cross = (_in_code_basis(x, conditioning) for x in (moments.hessian, moments.cross))
    damping = _DAMPING * hessian.diagonal().mean().clamp_min(1e-30)
    for matrix in (hessian, cross):
        matrix.diagonal().add_(damping)
    # Activation order: the channels that matter most go first, while others can make up for them.
    order = hessian.diagonal().argsort(descending=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    values = format.to_code_basis(weight) @ (cross @ inverse).float()
    cholesky = torch.linalg.cholesky(inverse[order][:, order], upper=True)
    cholesky = (cholesky / cholesky.diagonal()[:, None]).float()

    width = format.group_width(weight.shape[1])
    grid = affine.best_grid(in_groups(values, width), format, _SHARES)
    scales, zeros = (part.squeeze(-1) for part in grid)
    columns, groups = values.T[order], (order // width).tolist()
    grids = list(zip(scales.T.contiguous(), zeros.T.contiguous(), strict=True))
    codes = torch.empty_like(columns)
    for first in range(0, len(columns), _BLOCK_SIZE):
        end = min(first + _BLOCK_SIZE, len(columns))
        for i in range(first, end):
            scale, zero = grids[groups[i]]
            codes[i] = affine.nearest_codes(columns[i], scale, zero)
            columns[i] -= (codes[i] - zero) * scale
            columns[i + 1 : end].addr_(cholesky[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(cholesky[first:end, end:].T, columns[first:end], alpha=-1)
    return Quantized(
        format,
        weight.shape[1],
        codes[order.argsort()].T.to(torch.uint8).contiguous(),
        scales.to(format.scale_dtype),
        zeros.to(torch.uint8),
        conditioning=conditioning,
    )
