"""In `process-group` and in `launcher`, no module uses one that uses it, however indirectly."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def module_of(path, source):
    return tuple(
        part for part in path.relative_to(source).with_suffix("").parts if part not in ("mod", "lib")
    )


def paths_in(code):
    """Each path that begins at `crate` or `super`, with a list in braces spread out."""
    for head, names in re.findall(r"\b((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?", code):
        for name in names.split(","):
            if "::" in head or name.strip():
                yield [*head.split("::"), *re.findall(r"\w+", name)]


def imports(source):
    files = {module_of(path, source): path for path in source.rglob("*.rs")}
    graph = {module: set() for module in files}
    for module, path in files.items():
        code = re.sub(r"//.*", "", path.read_text().partition("#[cfg(test)]\nmod tests {")[0])
        for first, *rest in paths_in(code):
            full = (*(module[:-1] if first == "super" else ()), *rest)
            graph[module].add(max((each for each in files if full[: len(each)] == each), key=len))
        # A module may name its own children with no prefix.
        children = [each for each in files if each and each[:-1] == module]
        graph[module] |= {child for child in children if re.search(rf"(?<![:\w]){child[-1]}::", code)}
        graph[module].discard(module)
    return graph


@pytest.mark.parametrize(
    ("crate", "user", "used"),
    [
        ("process-group", ("runtime", "group"), ("state", "world")),
        ("launcher", ("net", "link"), ("net", "listener")),
    ],
)
def test_no_files_and_no_folders_import_each_other(crate, user, used):
    files = imports(ROOT / crate / "src")
    assert used in files[user]
    folders = {module[:1]: set() for module in files}
    for module, imported in files.items():
        folders[module[:1]] |= {each[:1] for each in imported} - {module[:1]}
    for graph in (files, folders):
        graphlib.TopologicalSorter(graph).prepare()
