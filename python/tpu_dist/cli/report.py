"""Explain a failed or slow job from its flight records."""

import argparse
from pathlib import Path

from tpu_dist import _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder with the rank-N.json files")
    parser.add_argument("--attempt", metavar="ID", help="whose records to read; the default is the latest")
    parser.add_argument("--json", action="store_true", help="print for programs")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="also write a timeline that Perfetto opens"
    )


def run(args: argparse.Namespace) -> int:
    if args.trace is not None:
        _native.write_trace(args.folder, args.attempt, args.trace)
    print(_native.report(args.folder, args.attempt, args.json))
    return 0
