"""Runs tpurun in a scratch folder, reads what it prints, and leaves no process behind."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from tpu_dist._environment import PLUGIN

TPURUN = os.path.abspath(os.environ.get("TPURUN") or Path(sys.executable).with_name("tpurun"))
HERE = Path(__file__).parent
PUPPET = str(HERE / "workers" / "puppet.py")
SPEAKER = str(HERE / "workers" / "speaker.py")
TOKEN = "correct horse battery staple"
# Only a failing test waits this long.
DEADLINE = 90
# A host is given up after 3 s of silence.
BRISK = "keep_alive_interval=0.5,keep_alive_max_attempt=6"
# Lines of a script. The core reads the real bus, so its paths are moved to the faked one.
SEES_FAKED_CHIPS = """
    import os
    from pathlib import Path
    root, iterdir, stat = os.environ["TPU_DIST_SYSROOT"], Path.iterdir, Path.stat
    def moved(path):
        return Path(root + str(path)) if str(path).startswith(("/sys/bus/pci", "/dev/vfio")) else path
    Path.iterdir, Path.stat = lambda path: iterdir(moved(path)), lambda path, **how: stat(moved(path), **how)
"""


def until(condition, describe, timeout=DEADLINE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {describe()}"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except OSError:
        return False


def all_gone(pids, timeout=10):
    until(lambda: not any(map(alive, pids)), lambda: f"the end of {list(filter(alive, pids))}", timeout)


_handed_out = set()


def free_port():
    """A port below the kernel's own range, so that no outgoing connection takes it meanwhile."""
    first = 10000 + os.getpid() * 97 % 9000
    for port in range(first, first + 1000):
        if port not in _handed_out:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _handed_out.add(port)
                return port
    raise AssertionError("no free port")


def require(tool):
    path = shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{tool} is not installed")
    return path


class Process:
    """A process that a test started, with its output in files."""

    def __init__(self, command, folder, name, env, **options):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            self.popen = subprocess.Popen(list(map(str, command)), cwd=folder, env=env, **options)
        self.pid = self.popen.pid

    @property
    def raw(self):
        return self._out.read_bytes()

    @property
    def out(self):
        return self.raw.decode(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    def __repr__(self):
        return f"\n--- stdout\n{self.out[-2000:]}\n--- stderr\n{self.err[-4000:]}"

    def expect(self, pattern, count=1):
        """Waits for `count` matches in its output, and gives them all."""

        def matches():
            ended = self.popen.poll() is not None
            found = re.findall(pattern, self.out + self.err, re.MULTILINE)
            assert len(found) >= count or not ended, f"it ended without {pattern!r}: {self}"
            return found if len(found) >= count else None

        return until(matches, lambda: f"{count} of {pattern!r}: {self}")

    def workers(self, count):
        """What the first `count` puppets said when they started: their variables, `argv` and `pid`."""
        return [json.loads(line) for line in self.expect(r"started (\{.*\})\n", count)[:count]]

    def finish(self, code=0, timeout=DEADLINE):
        until(lambda: self.popen.poll() is not None, lambda: f"its exit: {self}", timeout)
        assert self.popen.returncode == code, self
        return self

    def refused(self, *words, code=2):
        """It started nothing and said one thing, with these words in it."""
        self.finish(code)
        assert self.out == "" and len(self.err.splitlines()) == 1, self
        assert all(word in self.err for word in words), self

    def kill(self):
        self.popen.kill()
        self.popen.wait(DEADLINE)


class Lab:
    """A scratch folder, and an environment in which no TPU, platform or metadata server is found."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        (folder / "tmp").mkdir()
        self.env = {
            **{
                name: os.environ[name]
                for name in ("PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONPATH")
                if name in os.environ
            },
            "LANG": "C.UTF-8",
            "PYTHON_EXEC": sys.executable,
            "TMPDIR": str(folder / "tmp"),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            "TPU_DIST_SYSROOT": str(folder / "root"),
            "TPU_DIST_VIRTUAL_STRICT": "1",
            "TPU_SKIP_MDS_QUERY": "1",
        }

    def spawn(self, *command, env=None, **options):
        env = {name: str(value) for name, value in {**self.env, **(env or {})}.items() if value is not None}
        self.processes.append(Process(command, self.folder, f"p{len(self.processes)}", env, **options))
        return self.processes[-1]

    def tpurun(self, flags, *program, inside=(), **options):
        """`flags` is split at spaces. The program is a puppet that exits at once, unless one is given."""
        return self.spawn(*inside, TPURUN, *flags.split(), *(program or [PUPPET]), **options)

    def script(self, text, name="worker.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return str(path)

    def tell(self, worker, order):
        """Has a waiting puppet run one line of Python."""
        draft = self.folder / "draft"
        draft.write_text(order)
        draft.rename(self.folder / f"order-{worker['pid']}")

    def release(self):
        """Has every waiting puppet, now and later, succeed."""
        (self.folder / "release").touch()

    def bare_python(self):
        """Variables under which workers get an interpreter with no installed package."""
        python = self.folder / "bare-python"
        python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"')
        python.chmod(0o755)
        return {"PYTHON_EXEC": python}

    def fake_virtual_slice(self):
        """Variables under which the virtual slice's packages are found, and fail if they are imported."""
        for package in ("torch_tpu", "tpu_dist", "xla_plugins"):
            self.script("raise SystemExit('imported')", f"site/{package}/__init__.py")
        self.script("", "site/tpu_dist/libtpu_dist_virtual_slice.so")
        self.script("", "site/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
        return {"PYTHONPATH": self.folder / "site", **self.bare_python()}

    def fake_chips(self, device_id, count, numa_nodes=None):
        """Adds TPUs behind VFIO to the fake sysfs tree, and gives their device files. A TPU host must have a
        PJRT plugin, so ours is named: with no virtual slice, it refuses to start a device."""
        self.env["TPU_LIBRARY_PATH"] = PLUGIN
        root = self.folder / "root"
        first = len(list(root.glob("sys/bus/pci/devices/*")))
        files = []
        for index in range(first, first + count):
            function = f"root/sys/bus/pci/devices/0000:00:{index:02x}.0"
            node = numa_nodes[index - first] if numa_nodes else -1
            for name, value in {"vendor": "0x1ae0", "device": device_id, "numa_node": node}.items():
                self.script(f"{value}\n", f"{function}/{name}")
            (self.folder / function / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{index}")
            files.append(Path(self.script("", f"root/dev/vfio/{index}")))
        return files

    def close(self):
        for process in reversed(self.processes):
            process.kill()


def by_rank(workers):
    return sorted(workers, key=lambda worker: int(worker["RANK"]))


def column(workers, name):
    return [worker.get(name) for worker in by_rank(workers)]


def events(job, kind=None):
    """The event log of a tpurun with --log-dir."""
    lines = Path(job.expect("logs are in (.*)")[0], "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if kind in (None, event["event"])]


def listening(port):
    """The addresses that listen on `port`, as /proc/net spells them."""
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[1].endswith(f":{int(port):04X}")]
