"""Picks a site's kernel. A pure function of the site, the options and the device's description."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ..config import Config
from ..formats.format import Format
from ..formats.table import choose_format, parse_format
from ..parsing import nearest
from ..passes.graph.sites import LinearSite, Site
from .interface import BaseKernel, Device, Kernel, MissingLibrary, Refusal

ALL = "all"
"""The key in `Route.rejected` of a reason that holds for every kernel."""

SKIPPED = Refusal("matches skip")


@dataclass(frozen=True)
class Route:
    kernel: BaseKernel | None
    rejected: dict[str, str]
    """The reason of each kernel that was passed over."""


class NoKernelError(ValueError):
    """The user's choice of kernels leaves none for a site that would otherwise have one."""


def check_kernel_names(config: Config, kernels: Sequence[BaseKernel]) -> None:
    names = [kernel.name for kernel in kernels]
    for option in ("kernels", "disabled_kernels"):
        for glob in getattr(config, option):
            if not any(_rank(name, [glob]) is not None for name in names):
                raise ValueError(f'{option}="{glob}" matches no kernel{nearest(glob, names)}')


def select(site: Site, config: Config, device: Device, kernels: Sequence[BaseKernel]) -> Route:
    """`config` is that of the device."""
    if isinstance(site, LinearSite):
        site, config = _with_format(site, config)
    candidates = [k for k in kernels if k.kind == site.kind and k.device_type == device.type]
    role = "experts" if isinstance(site, LinearSite) and site.experts else site.kind
    if role == "experts":
        candidates = [k for k in candidates if isinstance(k, Kernel) and k.takes_experts]
    if isinstance(site, LinearSite) and site.groups:
        role, candidates = "convolution", [k for k in kernels if k.takes_convolutions]
    if not candidates:
        return Route(None, {ALL: f"there is no {role} kernel for {device.type} devices"})
    # Kernels that `kernels` leaves out come first, so that the report has their reason.
    candidates.sort(
        key=lambda kernel: -1 if (rank := _rank(kernel.name, config.kernels)) is None else rank
    )

    rejected: dict[str, str] = {}
    other_policies: dict[str, str] = {}
    possible, supported = False, set()
    for kernel in candidates:
        if (mismatch := _refuse_policy(kernel, site, config)) is not None:
            other_policies[kernel.name] = mismatch
            continue
        if (refusal := kernel.is_supported(device)) is None:
            supported.add(kernel.name)
            refusal = kernel.can_implement(site)
        possible |= refusal is None
        if (reason := _refuse_choice(kernel, config) or refusal) is None:
            return Route(kernel.bind(site), rejected)
        rejected[kernel.name] = reason

    # Experts as written are a sound choice. So is attention, unless a name means only its kernels.
    named = any(
        {k.kind for k in kernels if _rank(k.name, [glob]) is not None} == {role}
        for glob in config.kernels
    )
    if possible and (role == "linear" or named):
        reasons = "".join(f"\n  {name}: {why}" for name, why in (rejected | other_policies).items())
        raise NoKernelError(f"kernels and disabled_kernels leave no kernel for {site}:{reasons}")

    # The report shows the last reason, so it should be that of the kernel which came closest.
    def closeness(name: str) -> tuple[bool, bool]:
        return name in supported, isinstance(rejected[name], MissingLibrary)

    return Route(None, {n: rejected[n] for n in sorted(rejected, key=closeness)} or other_policies)


def format_for(site: LinearSite, config: Config) -> Format:
    """What a float weight is rounded to."""
    # A convolution is bound by compute, so fewer bits would only cost accuracy.
    wanted = "int8" if site.groups else config.weight_dtype
    return choose_format(wanted, config.group_size, site.in_features, site.is_output_layer)


def _with_format(site: LinearSite, config: Config) -> tuple[LinearSite, Config]:
    """A site that says its format, and options that agree with it."""
    if site.format is not None:
        format = parse_format(site.format)
    elif config.weight_dtype == "float":
        return site, config
    else:
        format = format_for(site, config)
    if (weight_dtype := format.code_type.weight_dtype) != config.weight_dtype:
        config = config.with_options(weight_dtype=weight_dtype)
    return replace(site, format=str(format)), config


def _rank(name: str, globs: Iterable[str]) -> int | None:
    """The place of the first glob that matches. A name also stands for all that extend it."""
    words = enumerate(glob.lower() for glob in globs)
    lowered = name.lower()
    return next(
        (i for i, glob in words if fnmatchcase(lowered, glob) or fnmatchcase(lowered, f"{glob}_*")),
        None,
    )


def _refuse_policy(kernel: BaseKernel, site: Site, config: Config) -> Refusal | None:
    """Refuses a kernel that is meant for other options or for another format."""
    for option, value in kernel.policy.items():
        if (asked := getattr(config, option)) != value:
            return Refusal(f"implements {option}={value}, not {asked}")
    if isinstance(kernel, Kernel) and isinstance(site, LinearSite):
        return kernel.refuse_format(site)
    return None


def _refuse_choice(kernel: BaseKernel, config: Config) -> Refusal | None:
    if _rank(kernel.name, config.disabled_kernels) is not None:
        return Refusal("disabled by disabled_kernels")
    if config.kernels and _rank(kernel.name, config.kernels) is None:
        return Refusal("disabled: not among kernels")
    return None
