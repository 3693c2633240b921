"""Explain a failed job from its flight records."""

import argparse
from pathlib import Path

from tpu_dist import _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder with the rank-N.json files")
    parser.add_argument("--attempt", metavar="ID", help="whose records to read; the default is the latest")


def run(args: argparse.Namespace) -> int:
    print(_native.report(args.folder, args.attempt))
    return 0
