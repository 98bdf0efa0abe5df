"""The package's modules, and what each imports."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"


def parse_modules():
    """Return each module's syntax tree by its dotted name."""
    return {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): (
            ast.parse(path.read_text("utf-8"))
        )
        for path in sorted(SOURCE.rglob("*.py"))
    }


def list_imports():
    """Yield pairs of a module and a module that it imports, anywhere in its file."""
    trees = parse_modules()
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    yield module, submodule if submodule in trees else node.module
