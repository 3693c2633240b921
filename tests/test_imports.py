"""The package's modules form layers: none imports itself by way of others."""

import ast
import graphlib
import importlib.util

import pytest
from pool import ROOT


def imports(folder):
    """For each module of the package in `folder`, stubs included, those that it imports anywhere."""
    files = {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts): path
        for path in (*folder.rglob("*.py"), *folder.rglob("*.pyi"))
    }
    modules = {name.removesuffix(".__init__") for name in files}

    def named_by(node, package):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return [each if (each := f"{base}.{alias.name}") in modules else base for alias in node.names]
        # As in `sys.modules[...]` and `import_module(...)`.
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        return [node.value] if is_text and "." in node.value else []

    graph = {}
    for name, path in files.items():
        nodes, own = ast.walk(ast.parse(path.read_text())), name.removesuffix(".__init__")
        graph[own] = {each for node in nodes for each in named_by(node, name.rpartition(".")[0])} & modules
    return graph


def cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_the_package_has_no_cycle_of_imports():
    graph = imports(ROOT / "python" / "tpu_dist")
    assert {"tpu_dist._native", "tpu_dist._world"} <= graph["tpu_dist._backend"]
    assert cycle(graph) == []


@pytest.mark.parametrize(
    "last",
    [
        "def f():\n    from p import a",
        "if TYPE_CHECKING:\n    from p.a import A",
        "from . import a",
        "import p.a",
        "sys.modules.get('p.a')",
    ],
)
def test_a_cycle_is_found_however_it_is_written(tmp_path, last):
    (folder := tmp_path / "p").mkdir()
    for name, text in {"__init__": "", "a": "from p import b", "b": "from p.c import C", "c": last}.items():
        (folder / f"{name}.py").write_text(text)
    assert set(cycle(imports(folder))) == {"p.a", "p.b", "p.c"}
