"""Runs a command where only loopback exists, because Ray and libtpu look for cloud metadata by default."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "examples"
TPURUN = Path(sys.executable).with_name("tpurun")
SWITCHES = {
    "HF_HUB_OFFLINE": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray lowers its workers' priority, which starves them on a busy machine.
    "RAY_worker_niceness": "0",
    "RES_OPTIONS": "attempts:0",
    "TPU_SKIP_MDS_QUERY": "1",
    "WANDB_MODE": "disabled",
}
# SIOCSIFFLAGS with IFF_UP, and then the command.
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def run(folder, *command, timeout=500, **variables):
    """Returns the output of a command that must succeed. `folder` is its home and working directory."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    log = folder / "output.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*unshare, sys.executable, "-c", RAISE_LOOPBACK, *map(str, command)],
            cwd=folder,
            env={**os.environ, **SWITCHES, "HOME": str(folder), **variables},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    assert process.returncode == 0, log.read_text()[-8000:]
    return log.read_text()
