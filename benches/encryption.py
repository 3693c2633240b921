"""The fabric's speed between two hosts, with encryption and without, each beside gloo in the same run.

Loopback is never encrypted, so the ranks get an address each, in a network namespace of their own. It needs
`unshare` and `ip`, and prints a Markdown table. Use an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = ["4K", "256K", "4M", "64M"]
OPERATIONS = ["all_reduce", "all_gather"]
NETWORK = 'ip link set lo up && ip address add 10.79.0.1/24 dev lo && exec "$@"'
OWN_ADDRESS = 'TPU_DIST_ADDR=10.79.0.$((RANK + 1)) exec "$@"'


def measure(encrypts: bool, seconds: str) -> dict[str, list[str]]:
    """For each operation and size, the speed against gloo and the time of a call."""
    env = {
        **os.environ,
        "TPU_DIST_ENCRYPT": str(int(encrypts)),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "TPU_SKIP_MDS_QUERY": "1",
    }
    with tempfile.NamedTemporaryFile("r") as rows:
        command = [
            *["unshare", "--map-root-user", "--net", "sh", "-c", NETWORK, "sh"],
            *[str(Path(sys.executable).with_name("tpurun")), "--nproc-per-node", "2", "--no-python"],
            *["sh", "-c", OWN_ADDRESS, "sh", sys.executable, "-m", "tpu_dist", "bench", "--tcp"],
            *["--ops", *OPERATIONS, "--sizes", ",".join(SIZES), "--seconds", seconds, "--json", rows.name],
        ]
        subprocess.run(command, env=env, stdout=sys.stderr, check=True, timeout=900)
        cells: dict[str, list[str]] = {}
        for row in map(json.loads, rows):
            own, gloo = row["seconds"]["tpu_dist"], row["seconds"]["gloo"]
            cells.setdefault(row["op"], []).append(f"{gloo / own:.2f}x ({own * 1e3:.3g} ms)")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="0.5", help="to spend on each figure")
    seconds = parser.parse_args().seconds
    found = {"on": measure(True, seconds), "off": measure(False, seconds)}
    print(f"\n| Operation | Encryption | {' | '.join(SIZES)} |\n|---|---|" + "---:|" * len(SIZES))
    for operation in OPERATIONS:
        for name, cells in found.items():
            print(f"| {operation} | {name} | {' | '.join(cells[operation])} |")


if __name__ == "__main__":
    main()
