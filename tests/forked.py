"""Jobs whose ranks are forked from one import of torch, for tests that end ranks or need many.

Call `import_torch` first, in a process that has no threads. A `Forker` is such a process.
"""

import contextlib
import functools
import gc
import json
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

from pool import run_job

SLICE = "v5p:1x2x1"


@functools.cache
def slice_variables(slices):
    """What tpurun gives each rank of a job on virtual slices of two devices."""
    with tempfile.TemporaryDirectory() as folder:
        save = ["sh", "-c", 'env -0 > "$0/$RANK"', folder]
        code, output = run_job("--virtual", SLICE, "--slices", slices, "--no-python", *save)
        assert code == 0, output
        texts = [Path(folder, str(rank)).read_text() for rank in range(2 * slices)]
    return [dict(entry.split("=", 1) for entry in text.split("\0")[:-1]) for text in texts]


def import_torch(device):
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    # A `Forker` inherits "spawn", whose locks have names that a killed rank would leave behind.
    multiprocessing.set_start_method("fork", force=True)
    if device == "tpu":
        slice_variables(2)
        os.environ.update(slice_variables(1)[0])
    else:
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    import torch
    import torch.distributed.checkpoint
    import torch.distributed.fsdp
    import torch.distributed.pipelining

    torch.set_num_threads(1)
    # Their first uses import for seconds, which would make a rank late by more than a test's timeout.
    torch.testing.assert_close(torch.ones(1), torch.ones(1))
    torch.optim.SGD([torch.ones(1)]).step()


def fork(body):
    if pid := os.fork():
        with contextlib.suppress(ProcessLookupError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        # Or its collector would copy all of the parent's pages.
        gc.freeze()
        body()
    finally:
        os._exit(0)


class Job:
    """Calls `main(job, rank)` on each rank, in a default group. `hosts` has each rank's host.

    As under tpurun, the store outlives every rank. On `tpu`, a host is a virtual slice of two ranks.
    """

    def __init__(self, main, hosts, **env):
        self.main, self.hosts, self.env = main, hosts, env
        self.device = "tpu" if "TPU_DIST_VIRTUAL" in os.environ else "cpu"

    def __enter__(self):
        self._folder, self._secret = tempfile.TemporaryDirectory(), secrets.token_hex(32)
        self.folder = Path(self._folder.name)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self._port = listener.getsockname()[1]
            self._store = fork(lambda: self._serve_store(listener))
        self.pids = [fork(functools.partial(self._run, rank)) for rank in range(len(self.hosts))]
        return self

    def __exit__(self, _, error, __):
        for pid in [*self.pids, self._store]:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if error is not None:
            for rank in range(min(len(self.hosts), 8)):
                error.add_note(f"--- rank {rank}\n{self.output(rank)[-2000:]}")
        self._folder.cleanup()

    def output(self, rank):
        return (self.folder / f"log-{rank}").read_text(errors="replace")

    def post(self, name, value=None):
        """Leaves a value for another process of the test, without the process group."""
        (self.folder / f"draft-{name}").write_text(json.dumps(value))
        (self.folder / f"draft-{name}").rename(self.folder / name)

    def has(self, name):
        return (self.folder / name).exists()

    def wait(self, name, rank=None, timeout=120):
        """Waits for a value. If `rank` ends first, this gives its exit code or signal."""
        deadline = time.monotonic() + timeout
        while True:
            ended = rank is not None and os.waitid(
                os.P_PID, self.pids[rank], os.WEXITED | os.WNOHANG | os.WNOWAIT
            )
            if self.has(name):
                return None
            assert not self.has("crash"), self.fetch("crash")
            if ended:
                return ended.si_status
            assert time.monotonic() < deadline, f"a rank hung: there is no {name}"
            time.sleep(0.02)

    def fetch(self, name, rank=None, timeout=120):
        code = self.wait(name, rank, timeout)
        assert code is None, f"rank {rank} ended with {code}"
        return json.loads((self.folder / name).read_text())

    def results(self, ranks=None, timeout=120):
        return [self.fetch(f"result-{rank}", rank, timeout) for rank in ranks or range(len(self.hosts))]

    def _log(self, name):
        log = os.open(self.folder / f"log-{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        os.close(log)

    def _serve_store(self, listener):
        import torch.distributed as dist

        self._log("store")
        _store = dist.TCPStore("127.0.0.1", self._port, is_master=True, master_listen_fd=listener.detach())
        signal.pause()

    def _run(self, rank):
        import torch.distributed as dist

        self._log(rank)
        try:
            if self.device == "tpu":
                os.environ.update(slice_variables(len(self.hosts) // 2)[rank])
                sys.modules["tpu_dist._virtual.plugin"].describe.cache_clear()
            else:
                os.environ["MEGASCALE_SLICE_ID"] = str(self.hosts[rank])
            os.environ.update(
                RANK=str(rank),
                WORLD_SIZE=str(len(self.hosts)),
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(self._port),
                TORCHELASTIC_USE_AGENT_STORE="True",
                TPU_DIST_JOB_SECRET=self._secret,
                TPU_DIST_FLIGHT_DIR=str(self.folder / "flight"),
                **self.env,
            )
            dist.init_process_group("tpu_dist", timeout=timedelta(seconds=120))
            self.post(f"result-{rank}", self.main(self, rank))
        except BaseException:
            self.post(f"crash-{rank}", f"rank {rank}: {traceback.format_exc()}")
            with contextlib.suppress(FileExistsError):
                os.link(self.folder / f"crash-{rank}", self.folder / "crash")
        # The end of a process is a fault to those that still need it, so only `main` decides on one.
        signal.pause()


class Forker(ProcessPoolExecutor):
    """Processes in which a test can make a `Job`."""

    def __init__(self, device, count=1):
        super().__init__(count, multiprocessing.get_context("spawn"), import_torch, (device,))

    def run(self, function, *args):
        return self.submit(function, *args).result()
