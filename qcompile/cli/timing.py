"""Times calls in alternating rounds, so that a noisy machine slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_round(call: Callable[[], object], seconds: float) -> float:
    """The median of as many calls as fill `seconds`."""
    times = [seconds_of(call)]
    while sum(times) < seconds:
        times.append(seconds_of(call))
    return statistics.median(times)


def alternate(
    calls: Mapping[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.3
) -> dict[str, float]:
    """Each call's median time over the rounds."""
    times = [
        {name: time_round(call, seconds) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(row[name] for row in times) for name in calls}
