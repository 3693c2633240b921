"""tpurun beside torchrun, and how its rendezvous scales. Prints Markdown tables.

    python benches/launcher.py [--runs N] [--tpurun PATH]

Workers import nothing, so the figures are the launchers' own. Each is the median of N runs.
"""

import argparse
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
Command = Sequence[str | Path]
TIMEOUT = 300
WORKERS = 4
# torchrun is measured at its best: without this, its import of torch also loads torch-tpu and libtpu.
ENV = {
    **os.environ,
    "PYTHON_EXEC": sys.executable,
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "TPU_SKIP_MDS_QUERY": "1",
}

# Reports its start. In the first attempt, rank 0 fails when the file appears; in the second, all succeed.
WORKER = """
import os, sys, time
os.write(1, f"up {time.monotonic()}\\n".encode())
while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if os.environ["RANK"] == "0" and os.path.exists(sys.argv[1]):
        os.write(1, f"failing {time.monotonic()}\\n".encode())
        os._exit(1)
    time.sleep(0.01)
"""


@contextmanager
def launched(command: Command) -> Iterator[subprocess.Popen[str]]:
    """A launcher that is stopped at the deadline, or when the block ends."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=ENV
    ) as process:
        watchdog = threading.Timer(TIMEOUT, process.terminate)
        watchdog.start()
        try:
            yield process
            if process.wait() != 0:
                sys.exit(f"{command[0]} exited with {process.returncode}")
        finally:
            watchdog.cancel()
            process.terminate()


def next_line(process: subprocess.Popen[str], word: str) -> tuple[float, float]:
    """When the next worker wrote this word, and when its line came out of the launcher."""
    for line in process.stdout or ():
        if match := re.search(rf"{word} (\S+)", line):
            return float(match[1]), time.monotonic()
    sys.exit(f"{process.args!r} ended before a worker said {word!r}")


def resident_mib(pid: int | str) -> float:
    """Summed over the launcher's processes, so pages that they share count twice."""
    if b"worker.py" in b"".join(Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:3]):
        return 0
    own = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return own + sum(map(resident_mib, children))


def one_host(launcher: Command) -> tuple[float, float, float]:
    """Milliseconds to the first line, MiB, and milliseconds from a failure until all workers run again."""
    with tempfile.TemporaryDirectory() as folder:
        worker, trigger = Path(folder, "worker.py"), Path(folder, "fail")
        worker.write_text(WORKER)
        flags = ["--standalone", f"--nproc-per-node={WORKERS}", "--max-restarts=1", f"--log-dir={folder}"]
        start = time.monotonic()
        with launched([*launcher, *flags, worker, trigger]) as process:
            lines = [next_line(process, "up") for _ in range(WORKERS)]
            memory = resident_mib(process.pid)
            trigger.touch()
            failed, _ = next_line(process, "failing")
            restarted = max(next_line(process, "up")[1] for _ in range(WORKERS))
    return (lines[0][1] - start) * 1e3, memory, (restarted - failed) * 1e3


def meeting(tpurun: Command, hosts: int) -> float:
    """Milliseconds for so many tpuruns to start on loopback, meet, run a worker each and exit."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--nnodes={hosts}", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--no-python"]
    start = time.monotonic()
    with ExitStack() as stack:
        agents = [stack.enter_context(launched([*tpurun, *flags, "printenv", "RANK"])) for _ in range(hosts)]
        ranks = sorted(int(agent.communicate()[0].split()[-1]) for agent in agents)
    if ranks != list(range(hosts)):
        sys.exit(f"{hosts} hosts got the ranks {ranks}")
    return (time.monotonic() - start) * 1e3


def simulated() -> list[tuple[int, float, int]]:
    """Hosts, seconds and bytes of a simulated job that meets, restarts once and ends."""
    test = [
        "cargo",
        "test",
        "-q",
        "--release",
        "-p",
        "tpu-dist-launcher",
        "--lib",
        "--",
        "--ignored",
        "--nocapture",
    ]
    output = subprocess.run(
        test, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True, timeout=1800
    ).stdout
    return [(int(n), float(s), int(b)) for n, s, b in re.findall(r"scaling (\d+) (\S+) (\d+)", output)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--tpurun", default=os.environ.get("TPURUN", Path(sys.executable).with_name("tpurun"))
    )
    arguments = parser.parse_args()
    tpurun, torchrun = [arguments.tpurun, "--no-tpu"], [sys.executable, "-m", "torch.distributed.run"]

    runs = [(one_host(tpurun), one_host(torchrun)) for _ in range(arguments.runs)]
    print(f"| One host, {WORKERS} workers | tpurun | torchrun | Ratio |\n|---|---:|---:|---:|")
    rows = ["To the first worker line, ms", "Peak resident memory, MiB", "Failure to restarted workers, ms"]
    for index, name in enumerate(rows):
        ours, theirs = (statistics.median(run[side][index] for run in runs) for side in (0, 1))
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.1f}x |")

    print("\n| Rendezvous | Hosts | Total, ms | Per host, ms | Bytes per host |\n|---|---:|---:|---:|---:|")
    for hosts in 4, 16, 64:
        total = statistics.median(meeting(tpurun, hosts) for _ in range(arguments.runs))
        print(f"| Real agents on loopback | {hosts} | {total:.0f} | {total / hosts:.2f} | |")
    for hosts, seconds, size in simulated():
        times = f"{seconds * 1e3:.0f} | {seconds * 1e3 / hosts:.2f}"
        print(f"| Simulated | {hosts} | {times} | {size // hosts} |")


if __name__ == "__main__":
    main()
