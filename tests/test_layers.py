"""The modules of `process-group` form layers: none uses one that uses it, however indirectly."""

import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "process-group" / "src"


def module_of(path):
    return tuple(
        part for part in path.relative_to(SOURCE).with_suffix("").parts if part not in ("mod", "lib")
    )


def paths_in(code):
    """Each path that begins at `crate` or `super`, with a list in braces spread out."""
    for head, names in re.findall(r"\b((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?", code):
        for name in names.split(","):
            if "::" in head or name.strip():
                yield [*head.split("::"), *re.findall(r"\w+", name)]


def imports():
    files = {module_of(path): path for path in SOURCE.rglob("*.rs")}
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


def test_no_files_and_no_folders_import_each_other():
    files = imports()
    assert ("state", "world") in files["runtime", "group"]
    folders = {module[:1]: set() for module in files}
    for module, used in files.items():
        folders[module[:1]] |= {each[:1] for each in used} - {module[:1]}
    for graph in (files, folders):
        graphlib.TopologicalSorter(graph).prepare()
