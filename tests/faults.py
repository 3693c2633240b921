"""Kills, stops or diverts a random rank at a random step, and checks what the others make of it.

    python tests/faults.py --seed 1 --faults 200

The ranks are forked from this process, which has imported torch and has no threads.
"""

import argparse
import dataclasses
import json
import os
import random
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

import torch
import torch.distributed as dist
from reference import MOVING, REDUCING, Case

TIMEOUT = 2
EXPECTED = {"kill": "PeerLostError", "stop": "CollectiveTimeoutError", "divert": "CollectiveMismatchError"}


@dataclasses.dataclass
class Fault:
    kind: str
    hosts: list
    victim: int
    cases: list
    delay: float
    """Seconds into its last call at which the victim is killed or stopped; 0 for just before it."""


def draw(rng, kind):
    hosts = rng.choice([[0, 0], [0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 2]])
    shapes = [(2,), (64, 16), (100_000, 3)]
    cases = [
        Case(rng.choice(REDUCING + MOVING), shape=rng.choice(shapes), asynchronous=rng.random() < 0.3)
        for _ in range(rng.randint(1, 8))
    ]
    return Fault(kind, hosts, rng.randrange(len(hosts)), cases, rng.choice([0, 0, rng.uniform(0.001, 0.03)]))


def rank_main(fault, rank, folder):
    os.environ.update(MEGASCALE_SLICE_ID=str(fault.hosts[rank]), TPU_DIST_FLIGHT_DIR=f"{folder}/flight")
    dist.init_process_group(
        "tpu_dist", f"file://{folder}/store", timedelta(seconds=60), len(fault.hosts), rank
    )
    dist.barrier()
    dist.set_timeout(timedelta(seconds=TIMEOUT if fault.kind == "stop" else 60))
    try:
        for case in fault.cases[:-1]:
            case.check("cpu")
        if rank == fault.victim and fault.kind == "divert":
            dist.all_reduce(torch.ones(7, dtype=torch.int16))
        elif rank == fault.victim:
            # A child, like a data loader's worker, inherits the rank's sockets and outlives it.
            if os.fork() == 0:
                time.sleep(fault.delay)
                Path(folder, "struck").write_text(str(time.monotonic()))
                os.kill(os.getppid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
                time.sleep(60)
                os._exit(0)
            time.sleep(0 if fault.delay else 60)
        for _ in range(100_000):
            fault.cases[-1].check("cpu")
    except dist.DistBackendError as error:
        return type(error).__name__, str(error), time.monotonic()


def spawn(fault, rank, folder):
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        Path(folder, f"draft-{rank}").write_text(json.dumps(rank_main(fault, rank, folder)))
    except BaseException:
        Path(folder, f"draft-{rank}").write_text(json.dumps(["crash", traceback.format_exc(), 0]))
    finally:
        Path(folder, f"draft-{rank}").rename(Path(folder, f"result-{rank}"))
        # Half of the ranks leave at once, which must not be taken for the fault.
        time.sleep(60 * (rank % 2))
        os._exit(0)


def run(fault):
    """Gives the longest time from the fault to an error."""
    with tempfile.TemporaryDirectory() as folder:
        pids = [spawn(fault, rank, folder) for rank in range(len(fault.hosts))]
        told = [
            Path(folder, f"result-{rank}")
            for rank in range(len(pids))
            if rank != fault.victim or fault.kind == "divert"
        ]
        deadline = time.monotonic() + 40
        while not all(path.exists() for path in told) and time.monotonic() < deadline:
            time.sleep(0.02)
        for pid in pids:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        assert all(path.exists() for path in told), f"a rank hung: {fault}"
        struck, delays = Path(folder, "struck"), [0]
        for kind, message, at in (json.loads(path.read_text()) for path in told):
            culprit = {
                "kill": f": rank {fault.victim} was killed",
                "stop": f": rank {fault.victim} never",
                "divert": f"  rank {fault.victim} ",
            }
            assert kind == EXPECTED[fault.kind] and culprit[fault.kind] in message, (
                f"{kind}: {message}\n{fault}"
            )
            delays += [at - float(struck.read_text())] if struck.exists() else []
        return max(delays)


def shared_memory_in_use():
    status = os.statvfs("/dev/shm")
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    # Its first use imports for seconds, which would make a rank late by more than the timeout.
    torch.testing.assert_close(torch.ones(1), torch.ones(1))
    rng, before, slowest = random.Random(args.seed), shared_memory_in_use(), dict.fromkeys(EXPECTED, 0)
    for index in range(args.faults):
        kind = list(EXPECTED)[index % 3]
        slowest[kind] = max(slowest[kind], run(draw(rng, kind)))
    assert slowest["kill"] < 2, slowest
    assert shared_memory_in_use() <= before, "shared memory was left behind"
    print(
        f"{args.faults} faults, all named",
        f"at most {slowest['kill']:.2f} s after a kill and {slowest['stop']:.2f} s after a stop",
    )


if __name__ == "__main__":
    main()
