"""Polls the watches of many weights, and seals the result so that a warm call can check it fast."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ..torch_internals.tensors import storage_uses, tensor_uses
from .watch import Watch


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]


class Polled(NamedTuple):
    """A weight whose watch has just been polled."""

    alias: Tensor
    watch: Watch
    stamp: Hashable
    """None if the weight has none."""
    uses: tuple[int, int] | None
    """Its storage's use count and its own, if the watch found it held."""
    evidence: Hashable
    """The stamps and use counts of all the weights on its storage."""


def poll(
    weights: Sequence[Tensor], aliases: Sequence[Tensor], positions: Sequence[int]
) -> dict[int, Polled]:
    """Polls the weights at `positions`. `aliases` has each one's `.data`. The caller holds LOCK."""
    groups: dict[Watch, list[int]] = {Watch.on(aliases[i]): [] for i in positions}
    for position, alias in enumerate(aliases):
        if (found := Watch.find(alias)) in groups:
            groups[found].append(position)
    polled = {}
    for watch, group in groups.items():
        watch.poll(
            list({id(weights[i]): weights[i] for i in group}.values()), [aliases[i] for i in group]
        )
        shared = next(storage_uses([aliases[group[0]].untyped_storage()])) - len(group)
        evidence = tuple(
            (
                watch.stamp(weights[i]) if watch.has_stamp(weights[i]) else None,
                (shared, tensor_uses(weights[i])) if watch.is_held else None,
            )
            for i in group
        )
        for i, (stamp, uses) in zip(group, evidence, strict=True):
            polled[i] = Polled(aliases[i], watch, stamp, uses, evidence)
    return polled


class Seal:
    """What quiet watches showed at a poll. Checking it runs no Python for each weight."""

    def __init__(self, polled: Mapping[int, Polled]) -> None:
        """`polled` is by a weight's position."""
        self._wires = [weight.watch.is_armed for weight in polled.values()]
        stamped = {i: weight for i, weight in polled.items() if weight.stamp is not None}
        self._pick_stamped = picker(list(stamped))
        self._stamp = next((weight.watch.stamp for weight in stamped.values()), Watch.stamp)
        self._stamps = [weight.stamp for weight in stamped.values()]
        held = {i: weight.uses for i, weight in polled.items() if weight.uses}
        self._pick_held = picker(list(held))
        self._uses = [uses[kind] for kind in (0, 1) for uses in held.values()]

    def is_intact(self, weights: Sequence[Tensor], storages: Sequence[UntypedStorage]) -> bool:
        """The wires lie within `storages`, which the caller must keep alive."""
        if not all(self._wires):
            return False
        if self._uses:
            pick = self._pick_held
            uses = *storage_uses(pick(storages)), *map(tensor_uses, pick(weights))
            if any(map(operator.lt, uses, self._uses)):
                return False
        return list(map(self._stamp, self._pick_stamped(weights))) == self._stamps
