"""Time collectives beside gloo, MPICH or torch-tpu's own group, in the same processes.

It starts its own ranks on this host, for tpu tensors on its TPUs if it has any. Started by tpurun, as in
`tpurun -m tpu_dist bench --device tpu` on every host of a slice, it uses tpurun's ranks.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
import tempfile

from tpu_dist import _environment, _native
from tpu_dist.cli import _jobs
from tpu_dist.cli._operations import COALESCED, OPERATIONS
from tpu_dist.cli._programs import program

VIRTUAL_SLICE = "v5p:1x2x1"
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
        "--virtual",
        metavar="SLICE",
        help=f"for tpu tensors (default: this host's TPUs, else {VIRTUAL_SLICE})",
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


def _tpu_job(virtual: str | None) -> list[str]:
    if virtual is None and (host := _jobs.plan(*_jobs.THIS_HOST))["device_files"]:
        print(
            f"# On this host's TPUs, as {host['slice']}. For a slice of several hosts, run on each: "
            "tpurun -m tpu_dist bench --device tpu",
            flush=True,
        )
        return _jobs.THIS_HOST
    print(f"# On a virtual {virtual or VIRTUAL_SLICE} slice, whose times say nothing about a TPU", flush=True)
    return _jobs.on_virtual(virtual or VIRTUAL_SLICE)


def run(args: argparse.Namespace) -> int:
    args.peers = PEERS[args.device][:1] if args.peers is None else args.peers
    if not set(args.peers) <= set(PEERS[args.device]):
        raise ValueError(f"the peers for {args.device} tensors are {' and '.join(PEERS[args.device])}")
    if _native.IS_DEMO_BUILD:
        raise ValueError("`make demo` built this without optimization: run `make setup` before timing it")
    if args.ranks < 2:
        raise ValueError("--ranks must be at least 2")
    if _environment.is_set("RANK") or _environment.is_set("PMI_RANK"):
        from tpu_dist import _bench

        return _bench.run(args)

    again = ["-m", "tpu_dist", *sys.argv[1:]]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **_jobs.environment()}
    if args.device == "tpu":
        return subprocess.call(_jobs.command(*_tpu_job(args.virtual), *again), env=env)
    # CPU tensors need no core, and it takes seconds to load.
    env |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "TPU_SKIP_MDS_QUERY": "1"}
    if "mpich" not in args.peers:
        return subprocess.call(_jobs.command(*_jobs.on_cpus(args.ranks), *again), env=env)
    if importlib.util.find_spec("mpi4py") is None:
        raise ValueError("the mpich peer needs: pip install mpich mpi4py")
    with tempfile.TemporaryDirectory() as folder:
        command = [program("mpiexec"), "-n", str(args.ranks), sys.executable, *again]
        return subprocess.call(command, env={**env, "TPU_DIST_BENCH_STORE": f"{folder}/store"})
