"""Imports run one way. Late imports and those under TYPE_CHECKING count too."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# As docs/how_it_works.md shows them, from the top. The package's loose files lie below all of these.
LAYERS = ["addons", "logs", "runtime", "engines", "data", "grading", "workers", "model", "cli"]
ADDONS = "lora_grpo.addons."
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in [*ROOT.glob("*.py"), *ROOT.glob("lora_grpo/**/*.py")]
}


def imported(nodes):
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found & FILES.keys()


def statements(module):
    return ast.parse(FILES[module].read_text()).body


def depth(module):
    if not module.startswith("lora_grpo."):
        return -1
    folder = module.split(".")[1]
    return LAYERS.index(folder) if FILES[module].parent.name != "lora_grpo" else len(LAYERS)


def is_annotation(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imports_of(module):
    """For its annotations, the package may name `Options`, and an add-on any top-level type."""
    found = imported(node for node in statements(module) if not is_annotation(node))
    named = imported(filter(is_annotation, statements(module))) - {"options"}
    return found | {name for name in named if not (module.startswith(ADDONS) and depth(name) < 0)}


def test_no_files_import_each_other_by_any_route():
    graphlib.TopologicalSorter({module: imports_of(module) for module in FILES}).prepare()


def test_the_package_imports_only_from_below():
    assert not [(module, other) for module in FILES for other in imports_of(module) if depth(other) < depth(module)]


def test_no_add_on_imports_another():
    def name(module):
        return module.split(".")[2] if module.startswith(ADDONS) else None

    pairs = [(module, other) for module in FILES if name(module) for other in imports_of(module) if name(other)]
    assert not [(module, other) for module, other in pairs if name(module) != name(other)]


def test_each_class_name_is_defined_once_and_no_source_mocks():
    names = Counter(node.name for module in FILES for node in statements(module) if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
    assert not [module for module, file in FILES.items() if "unittest" in file.read_text()]


def test_lora_and_fsdp_stand_alone():
    assert not imported(statements("lora")) and not imported(statements("fsdp"))
