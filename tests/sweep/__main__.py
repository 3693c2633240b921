"""Runs the sweep in children, so that one which aborts or hangs costs only its entry."""

import argparse
import collections
import faulthandler
import fnmatch
import importlib
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

PARTS = ("modules", "sizes", "optimizers", "composites", "distributions", "operators")
ENTRY_SECONDS = 300
PER_PROCESS = 100
"""The engine maps memory for each module that it compiles, and Linux gives a process 65,530 mappings."""
FAULTS = ("aborts", "differs", "raises")
OUTCOMES = (*FAULTS, "listed as missing", "same")
PORTING = (Path(__file__).parents[2] / "docs" / "porting.md").read_text()
MISSING = re.findall(r"`([\w.*]+)`", PORTING.partition("### Missing kernels")[2].partition("\n## ")[0])


def parse():
    parser = argparse.ArgumentParser("python -m sweep", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--dtypes", nargs="+", choices=("float32", "bfloat16"), default=("float32", "bfloat16")
    )
    parser.add_argument("--modes", nargs="+", choices=("eager", "compiled"), default=("eager", "compiled"))
    parser.add_argument("--only", default="", help="a regular expression for the entries' names")
    parser.add_argument("--samples", type=int, default=12, help="the most for an entry, eagerly")
    parser.add_argument("--compiled-samples", type=int, default=2)
    return parser.parse_args()


def outcomes_of(options, part, name, dtype, mode):
    """For each sample: `same`, `raises` or `differs`, and the details."""
    import torch

    from sweep.compare import DiffersError, NoGraphError, first_line

    torch.manual_seed(0)
    count = options.compiled_samples if mode == "compiled" else options.samples
    checks = importlib.import_module(f"sweep.{part}").checks
    for label, check in checks(name, getattr(torch, dtype), mode == "compiled", count):
        try:
            if check():
                yield "same", label
        except NoGraphError:
            continue
        except DiffersError as error:
            yield "differs", f"{error} ({label})"
        except Exception as error:
            yield "raises", f"{first_line(error)} ({label})"


def judged(name, outcome, details):
    """An error is no fault if the manual lists the kernel that it names, or else the entry."""
    kernel = re.search(r"operator 'aten::_?(\w+).* is not implemented", details)
    wanted = kernel[1] if kernel else name.removeprefix("nn.").removeprefix("functional.")
    is_listed = any(fnmatch.fnmatchcase(wanted, each) for each in MISSING)
    return "listed as missing" if outcome == "raises" and is_listed else outcome


def serve(link, log, options, entries):
    os.dup2(log.fileno(), sys.stderr.fileno())
    warnings.simplefilter("ignore")
    for entry in entries:
        log.seek(0)
        log.truncate()
        faulthandler.dump_traceback_later(ENTRY_SECONDS, exit=True)
        link.send(list(outcomes_of(options, *entry)))


def run(options, entries):
    """Each entry with its outcomes. One that ends its process has the outcome `aborts`."""
    entries, context = collections.deque(entries), multiprocessing.get_context("fork")
    while entries:
        ours, theirs = context.Pipe(duplex=False)
        with ours, theirs, tempfile.TemporaryFile("w+", errors="replace") as log:
            batch = list(itertools.islice(entries, PER_PROCESS))
            child = context.Process(target=serve, args=(theirs, log, options, batch))
            child.start()
            theirs.close()
            try:
                for entry in batch:
                    yield entry, ours.recv()
                    entries.popleft()
            except EOFError:
                log.seek(0)
                last = [line[:300] for line in log.read().splitlines() if " @ " not in line][-12:]
                yield entries.popleft(), [("aborts", "\n".join(last))]
            finally:
                child.kill()
                child.join()


def main():
    options = parse()
    os.environ.setdefault("TPU_DIST_VIRTUAL", "v5e:1x1")
    import torch

    torch.set_num_threads(1)
    entries = [
        (part, name, dtype, mode)
        for mode, dtype, part in itertools.product(options.modes, options.dtypes, options.parts)
        for name in importlib.import_module(f"sweep.{part}").ENTRIES
        # A compiled graph runs the same kernels, and the other parts show what tracing changes.
        if re.search(options.only, name) and (part, mode) != ("operators", "compiled")
    ]
    counts = collections.Counter()
    for entry, outcomes in run(options, entries):
        # The first sample with each outcome.
        found = {judged(entry[1], *outcome): outcome[1] for outcome in reversed(outcomes)}
        counts[next((each for each in OUTCOMES if each in found), "no sample")] += 1
        for outcome in found.keys() & FAULTS:
            print(outcome, *entry, found[outcome], flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return 1 if counts.keys() & FAULTS or not counts["same"] else 0


if __name__ == "__main__":
    sys.exit(main())
