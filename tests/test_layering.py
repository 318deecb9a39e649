"""Imports point one way, also those inside functions."""

import ast
import graphlib
import importlib.util
from pathlib import Path

from support import run_python

LAYERS = [
    {"facts", "frames", "gil"},
    {"torch_internals", "parsing", "messages", "outputs", "passes", "formats"},
    {"config", "program"},
    {"kernels"},
    {"compiler"},
    {"weights"},
    {"reports", "serving"},
    {"backend"},
    {"frontend"},
    {"export", "checkpoints"},
    {"integrations"},
    {"cli"},
    {"__init__", "__main__"},
]
"""Lowest first. A part may import only itself and lower layers."""


def imports():
    """What each module imports anywhere."""
    folders = [
        Path(importlib.util.find_spec(f"qcompile.{name}").origin).parent
        for name in ("cli", "passes")
    ]
    found = {}
    for folder, prefix in ((folders[0].parent, ["qcompile"]), (folders[1], ["qcompile", "passes"])):
        for path in folder.rglob("*.py"):
            parts = [*prefix, *path.relative_to(folder).with_suffix("").parts]
            found[".".join(parts)] = names = set()
            for node in ast.walk(ast.parse(path.read_text())):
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
    return [*module.split("."), None][1] if module.startswith("qcompile") else None


def test_each_part_imports_only_lower_layers_and_there_is_no_cycle():
    level = {name: height for height, layer in enumerate(LAYERS) for name in layer}
    found = imports()
    upward = [
        (module, name)
        for module, names in found.items()
        for name in names
        if part(name) not in (None, part(module)) and level[part(name)] >= level[part(module)]
    ]
    assert not upward
    graphlib.TopologicalSorter(found).prepare()


def test_kernels_know_no_pass_and_few_parts_know_transformers():
    for module, names in imports().items():
        if part(module) == "kernels":
            assert all(".sites" in name for name in names if part(name) == "passes"), module
        if any(name.startswith("transformers") for name in names):
            knowing = "serving", "checkpoints", "integrations", "cli", "frontend"
            assert part(module) in knowing, module


def test_running_a_model_imports_no_report():
    code = """
        import sys, torch, qcompile
        with torch.no_grad():
            qcompile.compile(torch.nn.Sequential(torch.nn.Linear(64, 64)))(torch.ones(64))
        print([name for name in ("qcompile.program", "qcompile.reports") if name in sys.modules])
    """
    assert run_python(code) == "['qcompile.program']"
