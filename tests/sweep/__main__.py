"""Runs the sweep in children, so that one which aborts or hangs costs only its entry."""

import argparse
import collections
import importlib
import itertools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings

PARTS = ("modules", "optimizers", "composites", "distributions", "operators")
ENTRY_SECONDS = 600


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
    parser.add_argument("--json", help="a file for each entry's outcomes")
    return parser.parse_args()


def outcomes_of(options, part, name, dtype, mode):
    """For each sample: `same`, `raises` or `differs`, and the details."""
    import torch

    from sweep.compare import DiffersError, first_line

    torch.manual_seed(0)
    count = options.compiled_samples if mode == "compiled" else options.samples
    checks = importlib.import_module(f"sweep.{part}").checks
    for label, check in checks(name, getattr(torch, dtype), mode == "compiled", count):
        try:
            if check():
                yield "same", label
        except DiffersError as error:
            yield "differs", f"{error} ({label})"
        except Exception as error:
            yield "raises", f"{first_line(error)} ({label})"


def serve(link, log, options, entries):
    os.dup2(log.fileno(), sys.stderr.fileno())
    warnings.simplefilter("ignore")
    for entry in entries:
        link.send(list(outcomes_of(options, *entry)))


def run(options, entries):
    """Each entry with its outcomes. One that ends its process has the outcome `aborts`."""
    entries, context = collections.deque(entries), multiprocessing.get_context("fork")
    while entries:
        ours, theirs = context.Pipe(duplex=False)
        with ours, theirs, tempfile.TemporaryFile("w+", errors="replace") as log:
            child = context.Process(target=serve, args=(theirs, log, options, entries))
            child.start()
            theirs.close()
            try:
                while entries:
                    if not ours.poll(ENTRY_SECONDS):
                        raise EOFError
                    yield entries[0], ours.recv()
                    entries.popleft()
            except EOFError:
                log.seek(0)
                last = [line for line in log if " @ " not in line][-4:]
                yield entries.popleft(), [("aborts", "".join(last)[-600:])]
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
    counts, records = collections.Counter(), []
    for entry, outcomes in run(options, entries):
        records.append([*entry, outcomes])
        found = dict(reversed(outcomes))
        worst = next((each for each in ("aborts", "differs", "raises", "same") if each in found), "no sample")
        counts[worst] += 1
        for outcome in found.keys() - {"same"}:
            print(outcome, *entry, found[outcome], flush=True)
    print(dict(counts))
    if options.json:
        with open(options.json, "w") as file:
            json.dump(records, file)
    return 1 if counts["differs"] or counts["aborts"] else 0


if __name__ == "__main__":
    sys.exit(main())
