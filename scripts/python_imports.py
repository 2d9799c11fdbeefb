"""Prints each import between the modules in a folder as "importer imported", for tsort.

Imports inside functions count too. `from package import module` counts as one of the module alone.
"""

import ast
import sys
from pathlib import Path

root = Path(sys.argv[1])
modules = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for path in root.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}
for name, path in modules.items():
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = getattr(node, "module", None)
            for alias in node.names:
                whole = f"{parent}.{alias.name}" if parent else alias.name
                if (imported := whole if whole in modules else parent) in modules:
                    print(name, imported)
