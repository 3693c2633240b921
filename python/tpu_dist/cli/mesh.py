"""Plan a device mesh on a slice, with no job running."""

import argparse
import json
import sys
from pathlib import Path

from tpu_dist import _native
from tpu_dist.cli._shapes import numbers

MAX_MEBIBYTES = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--topology", required=True, metavar="SLICE", help="such as v5e:4x4, v5p-128 or v5p:4x4x8_twisted")
    add("--slices", type=int, default=1, metavar="N", help="slices joined by DCN (default: 1)")
    add("--shape", required=True, metavar="A,B", help="axis sizes, from the quietest axis to the busiest")
    add("--dcn-shape", metavar="A,B", help="slices that each axis spans (default: the quietest span them)")
    add("--traffic", metavar="A,B", help="relative traffic on each axis; it replaces the order of the axes")
    add("--names", metavar="A,B", help="names of the axes, for the table and the picture")
    add("--mib", type=int, default=64, metavar="N", help="size of the modelled all-reduce (default: 64)")
    add("--json", action="store_true", help="print the plan as JSON, with every device")
    add("--svg", type=Path, metavar="FILE", help="write a picture of each axis's rings")


def run(args: argparse.Namespace) -> int:
    shape = numbers("--shape", args.shape, int)
    dcn_shape = None if args.dcn_shape is None else numbers("--dcn-shape", args.dcn_shape, int)
    traffic = None if args.traffic is None else numbers("--traffic", args.traffic, float)
    names = [] if args.names is None else args.names.split(",")
    if names and len(names) != len(shape):
        raise ValueError(f"--names has {len(names)} names, but --shape has {len(shape)} axes")
    if not 1 <= args.mib <= MAX_MEBIBYTES:
        raise ValueError(f"--mib must be from 1 to {MAX_MEBIBYTES}, not {args.mib}")
    size = args.mib << 20

    plan = _native.plan_mesh(args.topology, args.slices, shape, dcn_shape, traffic)
    if args.svg is not None:
        try:
            args.svg.write_text(plan.svg(names), encoding="utf-8")
        except OSError as error:
            raise ValueError(f"cannot write {args.svg}: {error.strerror}") from None
    for warning in plan.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if not args.json:
        print(plan.table(names, size))
        return 0
    report = {
        "topology": plan.slice,
        "slices": args.slices,
        "shape": shape,
        "names": names,
        "modelled_bytes": size,
        "axes": plan.axes(size),
        "rank_order": plan.rank_order(size),
        "warnings": plan.warnings,
        "devices": plan.devices(),
    }
    print(json.dumps(report))
    return 0
