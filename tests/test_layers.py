"""Imports run one way. Late imports and those under TYPE_CHECKING count too."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# As docs/changing.md shows them, from the top. The package's loose files lie below all of these.
LAYERS = ["addons", "logs", "runtime", "engines", "data", "workers", "grading", "model", "cli"]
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


def test_no_files_import_each_other_by_any_route():
    graphlib.TopologicalSorter({module: imported(statements(module)) for module in FILES}).prepare()


def test_the_package_imports_only_from_below_but_for_options_in_an_annotation():
    upwards = []
    for module in FILES:
        for node in statements(module):
            is_annotation = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
            for other in imported([node]) - ({"options"} if is_annotation else set()):
                if depth(other) < depth(module):
                    upwards.append(f"{module} imports {other}")
    assert not upwards


def test_lora_and_fsdp_stand_alone():
    assert not imported(statements("lora")) and not imported(statements("fsdp"))
