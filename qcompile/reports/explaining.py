"""Builds a model's report from the records of the graphs that ran it."""

import math
from collections import Counter, defaultdict
from typing import Any

from torch import Tensor, nn

from ..compiler.outline import Outline
from ..kernels import roofline
from ..kernels.interface import digest
from ..kernels.selection import ALL
from ..passes.graph.sites import LinearSite
from ..torch_internals.dynamo import unwrap
from ..weights import naming
from ..weights.calibrated import STALE, Calibration
from ..weights.layers import PackedLayer
from ..weights.notes import notes_on
from ..weights.records import Record
from ..weights.store import model_tensors
from .report import Graph, Report, Site


def explain(model: Any) -> Report:
    """What runs now for a model, or for its compiled wrapper. Call the model first."""
    tensors = {id(tensor): tensor for _, tensor in model_tensors(model)}
    model = unwrap(model)
    names, records = naming.tensor_names(model), Record.of(model)

    # The same site may be in many graphs. The latest call wins, as it is what runs now.
    sites: dict[tuple[Any, ...], Site] = {}
    errors: dict[tuple[Any, ...], list[tuple[float, float]]] = defaultdict(list)
    hashes: dict[tuple[Any, ...], str | None] = {}
    for record in records:
        seen: Counter[object] = Counter()
        weights = record.weights
        for index, place in enumerate(record.planner.places):
            weight = None if place.weight is None else id(weights[place.weight])
            if weight is None or weight in names:
                seen[weight] += place.kind == "attention"
                key = weight, place.kind, place.view or seen[weight]
                name = "" if weight is None else naming.site_name(place.kind, names[weight][0])
                errors[key] += record.errors.get(index, [])
                sites[key] = _site(record, index, name, tensors.get(weight or 0), errors[key])
                kernel = record.plan.routes[index].kernel
                hashes[key] = None if kernel is None else kernel.config_hash

    quantized: Counter[object] = Counter()
    for (weight, kind, _), site in sites.items():
        if kind != "attention":
            quantized[weight] += (
                math.prod(site.shape) if site.kernel and site.format != "float" else 0
            )
    matrices = {
        weight: tensor
        for weight, tensor in tensors.items()
        if weight in quantized or naming.is_weight_matrix(model, names[weight][0], tensor)
    }
    # A weight that is computed from several tensors has one site for all of them.
    convolutions = {site.name for site in sites.values() if site.kind == "convolution"}
    unseen = [
        _unseen(model, names[weight][0], matrices[weight], records)
        for weight in matrices
        if weight not in quantized
        and naming.site_name("convolution", names[weight][0]) not in convolutions
    ]
    sizes = {weight: _size(model, names[weight][0], tensor) for weight, tensor in matrices.items()}
    total = sum(sizes.values())
    covered = sum(min(quantized[weight], size) for weight, size in sizes.items())
    outlines = _outlines(records)
    return Report(
        sites=[*sites.values(), *unseen],
        coverage=covered / total if total else 0.0,
        graphs=_traced_graphs(records),
        config_hash=digest(sorted(set(filter(None, hashes.values())))),
        notes=[*notes_on(model), *_notes(model, records), *_unreplayed(outlines)],
        outlines=_graphs(outlines),
    )


def _traced_graphs(records: list[Record]) -> int:
    """Those of single layers took no trace, and count as one only if there is no other."""
    planners = {record.planner for record in records}
    return sum(not planner.is_untraced for planner in planners) or len(records[:1])


def _outlines(records: list[Record]) -> list[Outline]:
    plans = {id(record.plan): record.plan for record in records}.values()
    return [plan.lowered.outline for plan in plans if plan.lowered is not None]


def _unreplayed(outlines: list[Outline]) -> list[str]:
    reasons = dict.fromkeys(filter(None, (outline.why_no_replay for outline in outlines)))
    return [f"A graph cannot be replayed as a CUDA graph, because {why}." for why in reasons]


def _graphs(outlines: list[Outline]) -> list[Graph]:
    return [
        Graph(
            len(programs), sum(len(program.steps) for program in programs), list(calls[0]),
            [name for names in calls[1:-1] for name in names], list(calls[-1]),
            sum(step.skips_rows for program in programs for step in program.steps),
        )
        for programs, calls, _ in outlines
        if programs
    ]  # fmt: skip


def _size(model: nn.Module, name: str, tensor: Tensor) -> int:
    holder = naming.holder(model, name)
    if isinstance(holder, PackedLayer):
        return math.prod(tensor.shape[:-2]) * holder.out_features * holder.in_features
    return tensor.numel()


def _site(
    record: Record, index: int, name: str, weight: Tensor | None, errors: list[tuple[float, float]]
) -> Site:
    place, route = record.planner.places[index], record.plan.routes[index]
    shape: tuple[int, ...] = ()
    before = 0
    if place.kind != "attention" and weight is not None:
        shape = tuple(weight.shape) if place.view is None else place.view.shape
        before = math.prod(shape) * weight.element_size()
    if place.kind == "convolution" and place.view is not None and weight is not None:
        outputs, *taps, inputs = shape
        shape = outputs, inputs, *taps[-max(weight.dim() - 2, 1) :]
    elif place.kind == "linear" and isinstance(site := place.site, LinearSite):
        shape = *[site.experts] * (site.experts > 0), site.out_features, site.in_features
    error, norm = (sum(pair[i] for pair in errors) for i in (0, 1))
    return Site(
        name=name,
        kind=place.kind,
        kernel=None if route.kernel is None else route.kernel.name,
        rejected={kernel: str(reason) for kernel, reason in route.rejected.items()},
        format="float" if route.kernel is None else route.kernel.format,
        shape=shape,
        bytes_before=before,
        bytes_after=record.sizes.get(index, before),
        error=math.sqrt(error / norm if norm else error) if errors else None,
    )


def _unseen(model: nn.Module, name: str, weight: Tensor, records: list[Record]) -> Site:
    kind, reason = "linear", "no graph has seen it used as a linear layer's weight"
    if naming.is_convolution(model, name, weight):
        kind, reason = "convolution", "no graph has seen it in a plain 1-D or 2-D convolution"
    for record in records:
        if record.planner.reason_to_leave and any(used is weight for used in record.weights):
            reason = record.planner.reason_to_leave
    name, size = naming.site_name("linear", name), weight.nbytes
    return Site(name, kind, None, {ALL: reason}, "float", tuple(weight.shape), size, size)


def _notes(model: nn.Module, records: list[Record]) -> list[str]:
    if not records:
        return ["No graph has run this model yet. Call it first; QCOMPILE_DISABLE must be off."]
    planner = records[-1].planner
    devices = {place.device.type for record in records for place in record.planner.places}
    globs = dict.fromkeys(
        glob for device in sorted(devices) for glob in planner.config.for_device(device).skip
    )
    notes = [f'skip="{glob}" matches no module' for glob in naming.unmatched(model, globs)]
    if planner.reason_to_leave:
        notes.append(f"The latest graph ran in float, because {planner.reason_to_leave}.")
    if any(known.is_stale for part in model.modules() for known in Calibration.on(part).values()):
        notes.append(STALE)
    return notes + _bound(records[-1])


def _bound(record: Record) -> list[str]:
    """From published figures for the device, not from a measurement."""
    if not record.planner.places:
        return []
    chip = roofline.chip_of(device := record.planner.places[0].device)
    if chip is None and device.type != "cpu":
        return []
    tokens = roofline.balance(roofline.CHIPS[chip] if chip else roofline.TYPICAL_CPU)
    return [
        f"On {chip or 'a typical CPU'}, calls under about {tokens:.0f} tokens are bound by memory "
        "and larger ones by compute."
    ]
