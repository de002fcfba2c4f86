"""Each folder imports only from those before it, and no modules import each other in a circle."""

import ast
import graphlib
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = "_version core plugins labels tables concepts store reduce stats printing capture"
ORDER += " analysis probing formulas intervention answering"
RANK = {
    name: rank for rank, name in enumerate([*ORDER.split(), "plot", "report", "testing", "cli"])
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("ncd/**/*.py")
    if path.name != "__main__.py" and path != ROOT / "ncd/__init__.py"
}


# Where each name of the package comes from. They are imported on first use.
PUBLIC = {
    f"ncd.{name.name}": f"ncd.{node.module or name.name}"
    for node in ast.parse((ROOT / "ncd/__init__.pyi").read_text("utf-8")).body
    for name in node.names
}
# `Dissection.report` and `Activations.project` hand their object to code that builds on it.
METHODS = {
    ("ncd.analysis.dissection", "ncd.report"),
    ("ncd.store.activations", "ncd.store.projection"),
}


def named_in(source, package):
    """The dotted names that code imports, anywhere; reaches through `ncd.`; or has as text."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield ast.unparse(node)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            yield from (
                resolve_name(each.value, package)
                for each in node.args[:1]
                if isinstance(each, ast.Constant)
            )


def imported_by(source, package="ncd"):
    found = set()
    for name in named_in(source, package):
        name = PUBLIC.get(name, name)
        while name and name not in MODULES:
            name = name.rpartition(".")[0]
        found.add(name)
    return found - {""}


def imports(module):
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    return imported_by(path.read_text("utf-8"), package) - {module}


GRAPH = {module: imports(module) for module in MODULES}
PAIRS = {(module, target) for module, targets in GRAPH.items() for target in targets}


@pytest.mark.parametrize(
    "source",
    [
        "from ncd.analysis.dissect import dissect",
        "def f():\n    from .analysis import dissect",
        "def f():\n    import ncd.analysis.dissect",
        "from ncd import dissect",
        "import ncd\ndef f():\n    ncd.dissect()",
        "importlib.import_module('ncd.analysis.dissect')",
        "__import__('ncd.analysis.dissect')",
    ],
)
def test_every_way_to_import_is_seen(source):
    assert imported_by(source) == {"ncd.analysis.dissect"}


def test_folders_import_only_from_those_before_them():
    assert len(PAIRS) > 100
    assert METHODS <= PAIRS
    ranks = {module: RANK[module.split(".")[1]] for module in MODULES}
    assert [(a, b) for a, b in PAIRS - METHODS if ranks[a] < ranks[b]] == []


def test_there_is_no_import_circle():
    graph = {a: {b for b in targets if (a, b) not in METHODS} for a, targets in GRAPH.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_no_class_name_means_two_things():
    names = Counter(
        node.name.lstrip("_")
        for path in MODULES.values()
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
