"""Imports point one way."""

import ast
import graphlib
import importlib.util
from pathlib import Path

LAYERS = [
    {"formats", "passes"},
    {"kernels"},
    {"compiler", "weights"},
    {"backend"},
    {"frontend", "serving", "export", "checkpoints"},
    {"cli"},
]
"""Lowest first. The package's other modules need only be free of cycles."""


def imports():
    """What each module imports as it loads."""
    folders = [
        Path(importlib.util.find_spec(f"qcompile.{name}").origin).parent
        for name in ("cli", "passes")
    ]
    found = {}
    for folder, prefix in ((folders[0].parent, ["qcompile"]), (folders[1], ["qcompile", "passes"])):
        for path in folder.rglob("*.py"):
            parts = [*prefix, *path.relative_to(folder).with_suffix("").parts]
            found[".".join(parts)] = names = set()
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.Import):
                    names.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    base = [
                        *(parts[: -node.level] if node.level else []),
                        *filter(None, [node.module]),
                    ]
                    names.update(
                        ".".join([*base, *tail]) for a in node.names for tail in ([], [a.name])
                    )
    assert len(found) > 90
    return found


def part(module):
    return [*module.split("."), ""][1] if module.startswith("qcompile") else None


def test_no_layer_imports_a_higher_one_and_there_is_no_cycle():
    level = {name: height for height, layer in enumerate(LAYERS) for name in layer}
    found = imports()
    for module, names in found.items():
        for name in names:
            assert level.get(part(name), 0) <= level.get(part(module), len(LAYERS)), (module, name)
    graphlib.TopologicalSorter(found).prepare()


def test_the_passes_know_only_themselves_and_few_modules_know_transformers():
    for module, names in imports().items():
        if part(module) == "passes":
            assert set(map(part, names)) <= {"passes", None}, module
        if part(module) == "kernels":
            assert all(".sites" in name for name in names if part(name) == "passes"), module
        if any(name.startswith("transformers") for name in names):
            assert part(module) in ("serving", "checkpoints", "cli", "frontend"), module
