"""What it costs a training step to watch a job: `should_stop`, timed launches, pulses, logs and metrics.

The parts that a step runs take turns with steps that have none, in the same processes. The parts that run
beside it cannot be switched off in turns, so their processor time is given apart.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any
from unittest import mock

SECONDS = 120
STEPS_PER_TURN = 4
SCRAPE_SECONDS = 1
BESIDE = ("tpu-dist-pulse", "tpu-dist-stop")


def processor_seconds(pid: int, names: tuple[str, ...] | None = None) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    chosen = (each for each in threads if names is None or (each / "comm").read_text().strip() in names)
    return sum(int((each / "schedstat").read_text().split()[0]) for each in chosen) / 1e9


def measure(wrapper: str) -> None:
    import torch
    import torch.distributed as dist
    import tpu_dist
    from steps import gpt_step
    from tpu_dist import _bench, _world

    step = gpt_step(wrapper, dist.group.WORLD, "tpu")

    def turn(is_watched: bool) -> float:
        executor: Any = _world.current and _world.current.executor
        with mock.patch.object(executor, "notify", executor.notify if is_watched else lambda *_: None):
            start = time.perf_counter()
            for _ in range(STEPS_PER_TURN):
                if is_watched:
                    tpu_dist.should_stop()
                step()
                torch.accelerator.synchronize()
            return time.perf_counter() - start

    def beside() -> float:
        return processor_seconds(os.getpid(), BESIDE) + processor_seconds(os.getppid())

    step()
    for _ in range(10):
        turn(True)
    ratios, start, used = [], time.monotonic(), beside()
    while _bench._worst(time.monotonic() - start) < SECONDS:
        first, without, again, last = map(turn, (True, False, False, True))
        ratios.append((first + last) / (without + again))
    seconds = time.monotonic() - start
    in_step, share = 100 * (statistics.median(ratios) - 1), 100 * (beside() - used) / seconds
    # The standard error of a median.
    low, _, high = statistics.quantiles(ratios)
    error = 93 * (high - low) / len(ratios) ** 0.5
    if dist.get_rank() == 0:
        length = 1000 * seconds / len(ratios) / 4 / STEPS_PER_TURN
        print(
            f"Watching adds {in_step:.2f}% (+/- {error:.2f}) to a {wrapper} step of {length:.0f} ms, "
            f"and takes {share:.2f}% of a core beside it"
        )


def scrape(port: int, is_over: threading.Event) -> None:
    while not is_over.wait(SCRAPE_SECONDS):
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/metrics", timeout=10
            ).read()
        except ConnectionError:
            return


def launch() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    is_over = threading.Event()
    threading.Thread(target=scrape, args=(port, is_over), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--virtual v5p:1x2x1 --hang-timeout 600 --metrics-port {port} --log-dir".split()
        code = subprocess.call([Path(sys.executable).with_name("tpurun"), *flags, folder, __file__])
    is_over.set()
    return code


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(launch())
    import torch.distributed

    torch.distributed.init_process_group()
    measure("DDP")
    measure("FSDP2")
    torch.distributed.destroy_process_group()
