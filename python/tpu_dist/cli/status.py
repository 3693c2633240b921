"""Show where the ranks of a running job are, and who is holding the rest up.

Run it on any of the job's hosts, as the user who started the job.
"""

import argparse

from tpu_dist import _native


def process_id(text: str) -> int:
    if not 0 < int(text) < 2**31:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=process_id, help="a rank's process; by default, every job on this machine is shown"
    )
    parser.add_argument("--stacks", action="store_true", help="show the ranks' Python stacks too")
    parser.add_argument("--json", action="store_true", help="print for programs")


def run(args: argparse.Namespace) -> int:
    print(_native.status(args.pid, args.stacks, args.json))
    return 0
