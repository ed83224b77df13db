"""Imports inside the package run one way, and only the upper layers know of `auto` settings."""

import ast
import graphlib
from collections import Counter

from tests.support.launch import ROOT

PACKAGE_LAYERS = ["__main__", "estimators", "cli", "jobs", "checkpoint", "selection", "boosting", "tree"]
PACKAGE_LAYERS += ["model", "io", "metrics", "objectives", "dataset", "parallel", "compiled"]
PACKAGE_LAYERS += ["conversion", "config"]
LAYERS = [*PACKAGE_LAYERS, "files", "progress", "timing", "messages", "extras", "errors", "version"]

SYNTAX_TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "mpigbdt").rglob("*.py")
}


def find_imports(syntax_tree):
    """Yield every module that is imported, also inside functions. Relative imports start with a dot."""
    for node in ast.walk(syntax_tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            submodules = {f"{module}.{alias.name}" for alias in node.names}
            yield from submodules & SYNTAX_TREES.keys() or [module]


def get_layer_index(module):
    """Return the position of `module` in LAYERS. The public API in `mpigbdt` itself is above all."""
    return -1 if module == "mpigbdt" else LAYERS.index(module.split(".")[1])


def find_nodes(node_type):
    """Yield (module, node) for every syntax node of `node_type` in the package."""
    for module, syntax_tree in SYNTAX_TREES.items():
        yield from ((module, node) for node in ast.walk(syntax_tree) if isinstance(node, node_type))


IMPORTS = {module: set(find_imports(syntax_tree)) for module, syntax_tree in SYNTAX_TREES.items()}
INTERNAL_IMPORTS = {module: imported & SYNTAX_TREES.keys() for module, imported in IMPORTS.items()}


def test_no_import_is_relative():
    assert [module for module, imported in IMPORTS.items() if any(name[0] == "." for name in imported)] == []


def test_no_import_runs_upwards():
    edges = [(module, imported) for module in INTERNAL_IMPORTS for imported in INTERNAL_IMPORTS[module]]
    assert [edge for edge in edges if get_layer_index(edge[1]) < get_layer_index(edge[0])] == []


def test_imports_have_no_cycle():
    assert set(graphlib.TopologicalSorter(INTERNAL_IMPORTS).static_order()) == set(SYNTAX_TREES)


def test_no_dynamic_import_names_a_module_of_the_package():
    calls = [
        ast.unparse(call) for _, call in find_nodes(ast.Call) if "import_module" in ast.unparse(call.func)
    ]
    assert [call for call in calls if "mpigbdt" in call] == []


def test_the_learner_does_not_import_the_readers():
    learner_modules = [
        module for module in SYNTAX_TREES if module.startswith(("mpigbdt.boosting", "mpigbdt.tree"))
    ]
    imported = {name for module in learner_modules for name in INTERNAL_IMPORTS[module]}
    assert [name for name in imported if name.startswith("mpigbdt.io")] == []


def test_no_layer_between_selection_and_config_compares_with_auto():
    lower_layers = range(LAYERS.index("selection") + 1, LAYERS.index("config"))
    comparisons = [
        (module, node.lineno)
        for module, node in find_nodes(ast.Compare | ast.MatchValue)
        if get_layer_index(module) in lower_layers and "'auto'" in ast.unparse(node)
    ]
    assert comparisons == []


def test_only_the_parallel_package_imports_mpi4py():
    importers = {module for module in IMPORTS if any(name.startswith("mpi4py") for name in IMPORTS[module])}
    assert {module.split(".")[1] for module in importers} == {"parallel"}


def test_no_two_classes_have_the_same_name():
    name_counts = Counter(node.name for _, node in find_nodes(ast.ClassDef))
    assert [name for name, count in name_counts.items() if count > 1] == []
