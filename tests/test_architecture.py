"""Imports run one way, and the library never prints."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {
    "hierarchies": "hrn_hierarchies",
    "hrn": "hrn",
    "evaluation": "hrn_evaluation",
    "cli": "hrn_cli",
}
LAYERS = [
    "hrn_hierarchies",
    "hrn",  # the files directly in it: tree, settings, devices, errors
    "hrn.images",
    "hrn.data",
    "hrn.encoders",
    "hrn.models",
    "hrn.metrics",
    "hrn.fitting",
    "hrn.reports",
    "hrn.inference",
    "hrn.training",
    "hrn.graphs",
    "hrn.labelling",
    "hrn.web",
    "hrn_evaluation",
    "hrn_cli",
]


def layer(module):
    """The position in LAYERS, or -1 for another library."""
    return max(
        (at for at, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), default=-1
    )


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folder, *inner = path.relative_to(ROOT).parts[:-1]
            package = ".".join([PACKAGES[folder], *inner])
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_relative_imports_are_seen():
    assert "hrn_cli.output.err" in imports(ROOT / "cli/main.py")


@pytest.mark.parametrize("folder", PACKAGES)
def test_no_module_imports_a_later_layer(folder):
    upward = [
        (path.name, imported)
        for path in (ROOT / folder).rglob("*.py")
        for own in [".".join([PACKAGES[folder], *path.relative_to(ROOT / folder).parts[:-1]])]
        for imported in imports(path)
        if layer(imported) > layer(own)
    ]
    assert upward == []


def test_the_library_leaves_the_terminal_to_the_command_line():
    used = {name.split(".")[0] for path in (ROOT / "hrn").rglob("*.py") for name in imports(path)}
    assert "torch" in used and not used & {"rich", "typer"}


def test_no_modules_import_each_other_in_a_circle():
    modules = {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
        for folder, package in PACKAGES.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    needs = {
        module: {part for name in imports(path) for part in (name, name.rpartition(".")[0])}
        for module, path in modules.items()
    }
    order = list(TopologicalSorter(needs).static_order())  # which raises at a cycle
    assert order.index("hrn.taxonomy") < order.index("hrn.training.run")
