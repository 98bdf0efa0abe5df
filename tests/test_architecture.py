"""The structure that docs/architecture.md describes."""

import ast
import graphlib
import re
from collections import defaultdict

from tests.sources import ROOT, list_imports, parse_modules

ENTRY_MODULES = ("chartfuse", "chartfuse.__main__")


def read_layers():
    """Return the packages in the order of the page's table."""
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    section = page.split("## Packages")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)


def list_internal_imports():
    """The top-level package is left out, because it only re-exports names, lazily."""
    return [
        (module, imported)
        for module, imported in list_imports()
        if imported.startswith("chartfuse.") and module not in (*ENTRY_MODULES, imported)
    ]


def test_the_table_lists_every_package():
    packages = {name.split(".")[1] for name in parse_modules() if name not in ENTRY_MODULES}
    assert sorted(read_layers()) == sorted(packages)


def test_a_package_imports_only_those_above_it():
    layers = read_layers()
    assert [
        (module, imported)
        for module, imported in list_internal_imports()
        if layers.index(imported.split(".")[1]) > layers.index(module.split(".")[1])
    ] == []


def test_there_is_no_import_cycle():
    graph = defaultdict(set)
    for module, imported in list_internal_imports():
        graph[module].add(imported)
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises CycleError.
    assert set(order) >= set(graph)


def test_no_object_is_modified_through_vars():
    pattern = re.compile(r"vars\([^()]*\)\.(update|pop)\(|__dict__\.update\(")
    assert [
        module for module, tree in parse_modules().items() if pattern.search(ast.unparse(tree))
    ] == []
