"""Compile modules with the real TPU compiler, on a machine that has no TPU.

Give it the files or folders that TPU_DIST_DUMP wrote. With none, it compiles every kind of module that
the process group can launch. The exit code is 1 if libtpu does not accept them all.
"""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

from tpu_dist import _environment, _native
from tpu_dist.cli._shapes import numbers

CHILD = ["-P", "-c", "from tpu_dist import _native; _native.serve_compiler()"]
# libtpu's errors can quote a whole module.
MAX_REASON_LINES = 6
MAX_LINE_CHARACTERS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("modules", nargs="*", type=Path, metavar="PATH", help="a StableHLO file, or a folder of .mlir files")
    add("--target", required=True, metavar="SLICE", help="such as v5e:2x4, v6e-8 or tpu7x:4x4x4")
    add("--slices", type=int, default=1, metavar="N", help="slices joined by DCN (default: 1)")
    add("--shape", metavar="A,B", help="compile our own set for the world and for each axis of this mesh")
    add("--only", action="append", metavar="TEXT", help="keep modules whose name has TEXT; may be repeated")
    add("--flag", action="append", default=[], metavar="NAME=VALUE", help="an XLA flag; may be repeated")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each module (default: 600)")
    add("--libtpu", type=Path, metavar="FILE", help="the compiler (default: that of the libtpu package)")


class File:
    """A module on disk."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path

    def code(self) -> bytes:
        if not self.path.is_file():
            raise ValueError(f"{self.path} is not a file or a folder")
        if self.path.stat().st_size > _native.MAX_MODULE_BYTES:
            raise ValueError(f"{self.path} is larger than {_native.MAX_MODULE_BYTES >> 20} MiB")
        return self.path.read_bytes()


def distinct_files(paths: Sequence[Path]) -> list[File]:
    """Ranks dump the same modules, so only the first copy of each is kept."""
    distinct: dict[bytes, File] = {}
    for path in paths:
        found = sorted(path.rglob("*.mlir")) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} holds no .mlir files; run the program with TPU_DIST_DUMP set to it")
        for file in map(File, found):
            distinct.setdefault(hashlib.sha256(file.code()).digest(), file)
    return list(distinct.values())


def installed_libtpu() -> Path:
    # TPU_LIBRARY_PATH is not used: under `tpurun --virtual` it names the virtual slice.
    if (library := _environment.libtpu_package()) is None:
        raise ValueError('libtpu is not installed: pass --libtpu FILE, or run: pip install "tpu-dist[tpu]"')
    return Path(library)


def flag(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError(f"--flag takes NAME=VALUE, not {text!r}")
    return name, value


def say(line: str) -> None:
    """File names and libtpu's quotations of a module must not drive the terminal."""
    print("".join(c if c.isprintable() else "?" for c in line[:MAX_LINE_CHARACTERS]), flush=True)


def explain(reason: str) -> None:
    for line in reason.strip().splitlines()[:MAX_REASON_LINES]:
        say(f"    {line}")


def check(compiler: _native.Compiler, module: File | _native.Case, progress: str) -> bool:
    verdict, detail = compiler.compile(module.code())
    line = f"{progress} {verdict:<7} {module.name}"
    if verdict == "ok":
        say(f"{line}  ({detail})" if isinstance(module, File) else line)
        return True
    say(line)
    explain(detail)
    if verdict != "timeout" and isinstance(module, _native.Case):
        for part in module.by_dtype():
            verdict, detail = compiler.compile(part.code())
            if verdict != "ok":
                explain(f"{verdict}: {part.name}")
    return False


def run(args: argparse.Namespace) -> int:
    modules: list[File | _native.Case] = [*distinct_files(args.modules)]
    if args.shape is not None or not args.modules:
        shape = None if args.shape is None else numbers("--shape", args.shape, int)
        modules += _native.suite(args.target, args.slices, shape)
    if args.only:
        modules = [module for module in modules if any(text in module.name for text in args.only)]
        if not modules:
            raise ValueError(f"no module's name has any of {args.only}")

    flags = [flag(text) for text in args.flag]
    libtpu = (args.libtpu or installed_libtpu()).absolute()
    compiler = _native.Compiler(
        (sys.executable, CHILD), libtpu, args.target, args.slices, flags, args.timeout
    )
    total = len(modules)
    accepted = sum(
        check(compiler, module, f"[{number:>{len(str(total))}}/{total}]")
        for number, module in enumerate(modules, 1)
    )
    target = args.target if args.slices == 1 else f"{args.slices} x {args.target}"
    say(f"libtpu accepted {accepted} of {total} modules for {target}. They were compiled, not run.")
    return 0 if accepted == total else 1
