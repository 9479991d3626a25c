"""Imports point one way: down the table of modules in docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = "cudnn_attn"
FILES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "src" / PACKAGE).rglob("*.py")
}


def imported_by(module):
    """Those inside functions too."""
    path, found = FILES[module], set()
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            named = (f"{source}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else source for name in named}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & set(FILES)


def rows_of_the_table():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Modules")[2]
    return {
        f"{PACKAGE}.{name.replace('/', '.')}".removesuffix(".__init__"): row
        for row, cell in enumerate(re.findall(r"^\| (`.*?) \|", table, re.M))
        for name in re.findall(r"`(.*?)`", cell)
    }


def test_the_table_names_every_module_and_imports_point_down_it():
    rows = rows_of_the_table()
    assert set(rows) <= set(FILES)

    def row_of(module):
        parent = module.rpartition(".")[0]
        assert module in rows or parent != PACKAGE, f"{module} is not in the table"
        return rows[module] if module in rows else row_of(parent)

    pairs = [(module, other) for module in FILES for other in imported_by(module)]
    assert len(pairs) > len(FILES)
    assert [(module, other) for module, other in pairs if row_of(other) < row_of(module)] == []


def test_no_imports_form_a_cycle():
    order = TopologicalSorter({module: imported_by(module) for module in FILES}).static_order()
    assert set(order) == set(FILES)
