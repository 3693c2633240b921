"""Time collectives beside gloo, MPICH or torch-tpu's own group, in the same processes.

It starts its own ranks. Started by tpurun, as in `tpurun -m tpu_dist bench --device tpu`, it uses those.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile

from tpu_dist.cli._programs import program

OPERATIONS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
COALESCED = "all_reduce_x32"
PEERS = {"cpu": ["gloo", "mpich"], "tpu": ["torch-tpu"]}


def _sizes(text: str) -> list[int]:
    matches = [
        re.fullmatch(r"([1-9]\d{0,9}) *([KMG]?)(?:I?B)?", part.strip().upper()) for part in text.split(",")
    ]
    if not all(matches):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes such as 8,4K,64M")
    return [int(match[1]) << 10 * ["", "K", "M", "G"].index(match[2]) for match in matches if match]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=list(PEERS), default="cpu")
    parser.add_argument("--ranks", type=int, default=2, help="for CPU tensors (default: 2)")
    parser.add_argument(
        "--virtual", metavar="SLICE", default="v5p:1x2x1", help="for tpu tensors (default: %(default)s)"
    )
    parser.add_argument("--tcp", action="store_true", help="treat each rank as a host, over loopback TCP")
    parser.add_argument("--ops", nargs="+", choices=[*OPERATIONS, COALESCED], default=OPERATIONS)
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument(
        "--sizes", type=_sizes, default="8,4K,256K,4M,64M", help="in bytes (default: %(default)s)"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=["gloo", "mpich", "torch-tpu"], help="default: gloo or torch-tpu"
    )
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="to spend on each figure (default: %(default)s)"
    )
    parser.add_argument("--json", metavar="FILE", help="append each row to FILE, as a line of JSON")


def run(args: argparse.Namespace) -> int:
    args.peers = PEERS[args.device][:1] if args.peers is None else args.peers
    if not set(args.peers) <= set(PEERS[args.device]):
        raise ValueError(f"the peers for {args.device} tensors are {' and '.join(PEERS[args.device])}")
    if args.ranks < 2:
        raise ValueError("--ranks must be at least 2")
    if "RANK" in os.environ or "PMI_RANK" in os.environ:
        from tpu_dist import _bench

        return _bench.run(args)

    again = ["-m", "tpu_dist", *sys.argv[1:]]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TPU_SKIP_MDS_QUERY": "1", **os.environ}
    if args.device == "tpu":
        return subprocess.call([program("tpurun"), "--virtual", args.virtual, *again], env=env)
    # CPU tensors need no core, and it takes seconds to load.
    env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if "mpich" not in args.peers:
        return subprocess.call([program("tpurun"), "--nproc-per-node", str(args.ranks), *again], env=env)
    if importlib.util.find_spec("mpi4py") is None:
        raise ValueError("the mpich peer needs: pip install mpich mpi4py")
    with tempfile.TemporaryDirectory() as folder:
        command = [program("mpiexec"), "-n", str(args.ranks), sys.executable, *again]
        return subprocess.call(command, env={**env, "TPU_DIST_BENCH_STORE": f"{folder}/store"})
