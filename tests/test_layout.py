"""Each folder imports only from those before it, and no modules import each other in a circle."""

import ast
import graphlib
from pathlib import Path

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


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            for name in node.names:
                whole = f"{node.module}.{name.name}"
                if (target := whole if whole in MODULES else node.module) in MODULES:
                    yield target


def test_folders_import_only_from_those_before_them():
    pairs = [(module, target) for module in MODULES for target in imports(module)]
    assert len(pairs) > 100
    assert [p for p in pairs if RANK[p[0].split(".")[1]] < RANK[p[1].split(".")[1]]] == []


def test_there_is_no_import_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)
