"""Which of a model's parameters are one."""

from collections import defaultdict
from typing import Any


def tie_groups(model: Any) -> dict[str, list[str]]:
    """For each name of its state, all the names of that tensor once transformers has tied them."""
    state, sources = model.state_dict(keep_vars=True), model.all_tied_weights_keys

    def root(name: str) -> int:
        seen = {name}
        while (source := sources.get(name)) in state and source not in seen:
            seen.add(name := source)
        return id(state[name])

    groups = defaultdict(list)
    for name in state:
        groups[root(name)].append(name)
    return {name: group for group in groups.values() for name in group}
