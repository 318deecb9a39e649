"""What a kernel is: a `Kernel` for linear layers, or an `AttentionKernel`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NewType

import torch
from torch import Tensor

from ..passes.graph.sites import FLOATS as FLOATS
from ..passes.graph.sites import AttentionSite, Branch, Heads, LinearSite, Norm, Pages, Scores, Site
from ..program.provider import Provider

Refusal = NewType("Refusal", str)
"""Why a kernel cannot be used, with the values that decide it."""


class MissingLibrary(str):
    """A refusal that the user can mend, by installing what it names."""


@dataclass(frozen=True)
class Device:
    """All that selection may know of a device."""

    type: str
    name: str = ""
    capability: tuple[int, int] | None = None
    instruction_sets: tuple[str, ...] = ()
    """Those that this CPU has and the native module was built for."""
    isa_cap: str | None = None
    native_error: str | None = None
    """Why the native module did not load."""
    libraries: Mapping[str, str] = field(default_factory=dict)
    """The version of each provider's library that is installed, and of torch."""


class BaseKernel:
    """A stateless way to run one kind of site on one type of device: all that selection asks."""

    name: str
    """Starts with the provider, as in `cpu_w8a8_avx2`."""
    kind: str
    """That of its sites."""
    device_type: str = "cpu"
    format: str = "custom"
    """How the report describes the numerics."""
    policy: Mapping[str, object] = {}
    """Each option that the kernel reads, and the value of it that the kernel implements."""
    layout_version: int = 1
    """To be raised whenever a constant's bytes or the results change."""
    takes_convolutions: bool = False

    @property
    def provider(self) -> Provider | None:
        """What takes this kernel's sites as steps of a program. Without one, each is a call."""
        return None

    def is_supported(self, device: Device) -> Refusal | None:
        """Refuses for want of hardware or a library."""
        return None

    def can_implement(self, site: Any) -> Refusal | None:
        """Refuses a site of this kernel's kind for its dtype or shape."""
        return None

    def bind(self, site: Any) -> "BaseKernel":
        """The kernel as it runs a site that it accepted."""
        return self

    def load(self) -> None:
        """Imports the kernel's library once it is chosen, and raises if that lacks an operator."""

    @property
    def config_hash(self) -> str:
        return digest([self.name, self.layout_version, dict(self.policy)])


class Kernel(BaseKernel):
    """Runs linear layers. `prepare` makes a constant once per weight, and the call uses it."""

    kind = "linear"
    folds: bool = True
    """False for a kernel that reads the model's own weight and has no constant."""
    keeps_addresses: bool = False
    """Whether a new constant is copied into the old one, which a CUDA graph may have captured."""

    def refuse_format(self, site: LinearSite) -> Refusal | None:
        """Refuses a site for what its weight's bits mean."""
        return Refusal("needs a float weight") if site.stored else None

    def prepare(self, weight: Tensor) -> Any:
        """Makes this kernel's constant from a float weight of [out_features, in_features].

        Only a tensor or a tuple of tensors is also kept in `cache_dir`.
        """
        raise NotImplementedError

    def __call__(self, x: Tensor, constant: Any, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, for an `x` with any leading dimensions and strides."""
        raise NotImplementedError

    def multiply_experts(self, x: Tensor, constant: Any, ends: Tensor) -> Tensor:
        """Optional: an MoE's product with stacked experts. Expert i has the rows up to ends[i]."""
        raise NotImplementedError

    def run_step(
        self, x: Tensor, norm: Norm | None, branches: Sequence[Branch]
    ) -> list[Tensor] | None:
        """Optional: the results of layers that share an input. None leaves each to the call."""
        raise NotImplementedError

    @property
    def takes_steps(self) -> bool:
        return type(self).run_step is not Kernel.run_step

    @property
    def takes_experts(self) -> bool:
        return type(self).multiply_experts is not Kernel.multiply_experts


class AttentionKernel(BaseKernel):
    """Runs attention, over tensors or over the pages of a cache."""

    kind = "attention"

    def attend(
        self, query: Heads, keys: tuple[Heads, Heads] | Pages, scores: Scores, dtype: torch.dtype
    ) -> Tensor | None:
        """See `passes.graph.nodes.attention`. None leaves this one call to torch."""
        raise NotImplementedError

    def append(self, *arguments: Any) -> None:
        """Optional: stands in for the `cache_append` that feeds the kernel's attention."""
        raise NotImplementedError

    @property
    def appends(self) -> bool:
        return type(self).append is not AttentionKernel.append


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def refuse_dtype(site: Site) -> Refusal | None:
    dtypes = [site.input_dtype]
    if isinstance(site, LinearSite) and not site.stored:
        dtypes.append(site.weight_dtype)
    for dtype in dtypes:
        if dtype not in FLOATS:
            return Refusal(f"needs float32, bfloat16 or float16, got {dtype}")
    return None


def refuse_float_cache(site: AttentionSite) -> Refusal | None:
    if site.has_sinks:
        return Refusal("takes no attention sinks")
    if site.cache_dtype is None or site.cache_dtype in FLOATS:
        return Refusal("needs an 8-bit paged cache; the device's own attention serves the rest")
    return None


def refuse_to_quantize(site: LinearSite) -> Refusal | None:
    """The reasons that hold for every quantized kernel."""
    if site.stored:
        return refuse_dtype(site)
    shape = f"{site.out_features} x {site.in_features}"
    if site.groups > 1:
        return Refusal(f"a {'depthwise' if site.is_depthwise else 'grouped'} layer stays in float")
    if site.why_float is not None:
        return Refusal(site.why_float)
    if site.low_rank:
        return Refusal(f"a low-rank adapter ({shape}) stays in float")
    # Below this, rounding the input and making the call cost more than the product saves.
    if min(site.in_features, site.out_features) < 32 or site.in_features * site.out_features < 4096:
        return Refusal(f"too small to gain ({shape})")
    return refuse_dtype(site)
