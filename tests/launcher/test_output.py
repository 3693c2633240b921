"""Lines stay whole and labelled, none is lost in silence, and no reader can stall tpurun itself."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from .harness import BRISK, DEADLINE, TOKEN, TPURUN, all_gone, free_port, until

BOTH = "import os, sys; r = os.environ['RANK']; print('out', r); print('err', r, file=sys.stderr)"
FLOOD = """
    import os, pathlib, sys, time
    for _ in range(int(sys.argv[1])):
        sys.stdout.write(sys.argv[2] * 1000)
    pathlib.Path("flooded").write_text(str(os.getppid()))
    while not os.path.exists("release"):
        time.sleep(0.02)
"""


def without_cpu_warning(text):
    """The lines, less the one that only a machine with few CPUs gets."""
    return [line for line in text.splitlines() if not line.startswith("tpurun: 4 workers share ")]


def peak_mib_after_flood(lab):
    marker = lab.folder / "flooded"
    agent = until(lambda: marker.exists() and marker.read_text(), lambda: "the flood to pass")
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{agent}/status").read_text())[1]) / 1024
    lab.release()
    return peak


def test_lines_written_in_pieces_stay_whole_on_a_shared_pipe(lab):
    script = lab.script("""
        import os
        digit = os.environ["RANK"].encode()
        for number in range(200):
            for _ in range(10):
                os.write(1 + number % 2, digit * 1000)
            os.write(1 + number % 2, b"\\n")
    """)
    job = lab.tpurun("--nproc-per-node 4", script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = without_cpu_warning(job.popen.communicate(timeout=DEADLINE)[0].decode())
    assert sorted(lines) == [f"[rank{rank}]: " + str(rank) * 10000 for rank in range(4) for _ in range(200)]


def test_any_bytes_pass_unchanged(lab):
    script = lab.script(r"import os; os.write(1, b'\xff\x00\x1b[1m\n\ndos\r\n[rank0]: torch\nno end')")
    lines = [b"\xff\x00\x1b[1m", b"", b"dos", b"torch", b"no end"]
    assert lab.tpurun("", script).finish().raw == b"".join(b"[rank0]: " + line + b"\n" for line in lines)


BAR = """
    import os, time
    os.write(1, b"\\r10%\\r50%")
    while not os.path.exists("release"):
        time.sleep(0.02)
    os.write(1, b"\\r100%\\n")
"""


def test_a_progress_bar_shows_in_a_log_while_it_runs(lab):
    job = lab.tpurun("", lab.script(BAR))
    job.expect("50%")
    lab.release()
    assert job.finish().raw == b"[rank0]: 10%\n[rank0]: 50%\n[rank0]: 100%\n"


def test_a_progress_bar_is_redrawn_in_place_on_a_terminal(lab):
    screen, terminal = pty.openpty()
    job = lab.tpurun("", lab.script(BAR), stdout=terminal)
    shown = b""
    while not shown.endswith(b"\n"):
        assert select.select([screen], [], [], DEADLINE)[0]
        shown += os.read(screen, 1000)
        if b"50%" in shown:
            lab.release()
    job.finish()
    os.close(screen), os.close(terminal)
    assert shown == b"[rank0]: 10%\r\x1b[K[rank0]: 50%\r\x1b[K[rank0]: 100%\r\n"


def test_a_slow_reader_loses_nothing(lab):
    script = lab.script("print(*(f'{number:099}' for number in range(100_000)), sep='\\n')")
    job = lab.tpurun("", script, stdout=subprocess.PIPE)
    select.select([], [], [], 1.5)
    lines = job.popen.communicate(timeout=DEADLINE)[0].splitlines()
    assert [int(line.split()[1]) for line in lines] == list(range(100_000))


NUMBERED = """
    import os, pathlib, sys
    pathlib.Path(f"agent-{sys.argv[1]}").write_text(str(os.getppid()))
    for number in range(int(sys.argv[1])):
        print(f"{number:0999}")
    sys.exit(int(sys.argv[2]))
"""


def test_a_reader_that_pauses_gets_every_line_and_the_summary_while_heartbeats_go_on(lab):
    # The first job ends during the pause, and the workers of the others are held back by it.
    script, pipe = lab.script(NUMBERED), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    flags = f"--nnodes 2 --master-port {free_port()} --rdzv-conf {BRISK} --node-rank"
    env = {"TPU_DIST_TOKEN": TOKEN, "TPU_DIST_LOG": "debug"}
    jobs = {
        (500, 3): lab.tpurun("", script, 500, 3, **pipe),
        (64_000, 0): lab.tpurun(f"{flags} 0", script, 64_000, 0, env=env, **pipe),
        (5000, 0): lab.tpurun(f"{flags} 1", script, 5000, 0, env=env, **pipe),
    }
    time.sleep(8)
    agent = (lab.folder / "agent-64000").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{agent}/status").read_text())[1]) < 40 << 10
    with ThreadPoolExecutor() as pool:
        texts = pool.map(lambda job: job.popen.communicate(timeout=DEADLINE)[0].decode(), jobs.values())
        for ((count, code), job), text in zip(jobs.items(), texts, strict=True):
            assert list(map(int, re.findall(r"^\[rank\d\]: (\d+)$", text, re.M))) == list(range(count))
            assert job.popen.returncode == code and ("the job failed: rank 0" in text) == (code != 0)


def test_signals_work_while_the_reader_has_stopped_and_what_it_never_takes_is_counted(lab):
    script = lab.script("""
        import os, pathlib, signal, sys
        def save(*_):
            os.write(1, b"saving\\n" * 100_000)
            pathlib.Path("saved").touch()
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        pathlib.Path("pid").write_text(str(os.getpid()))
        while True:
            os.write(1, b"x" * 999 + b"\\n")
    """)
    running = lab.tpurun("--shutdown-timeout 600", script, stdout=subprocess.PIPE)
    ended = lab.tpurun("", lab.script(NUMBERED, "short.py"), 500, 0, stdout=subprocess.PIPE)
    pid = lab.folder / "pid"
    until(lambda: pid.exists() and (lab.folder / "agent-500").exists(), lambda: "the workers")
    time.sleep(1)
    assert ended.popen.poll() is None
    running.popen.terminate(), ended.popen.send_signal(signal.SIGINT)
    all_gone([int(pid.read_text())])
    assert (lab.folder / "saved").exists()
    assert "stopped before the reader of stdout took its last" in running.finish(143).err
    untaken = int(re.search(r"its last (\d+) lines", ended.finish(130).err)[1])
    assert untaken + ended.popen.stdout.read().count(b"\n") == 500
    running.popen.stdout.close(), ended.popen.stdout.close()


def test_a_child_that_passes_a_workers_output_on_gets_to_finish(lab):
    script = lab.script("exec > >(sleep 0.3; cat); seq 3", "wrapper.sh")
    assert lab.tpurun("--no-python", "bash", script).finish().out == "[rank0]: 1\n[rank0]: 2\n[rank0]: 3\n"


def test_a_restart_does_not_wait_for_a_reader_that_has_stopped(lab):
    script = lab.script("""
        import os, pathlib, signal
        pathlib.Path("attempt-" + os.environ["TORCHELASTIC_RESTART_COUNT"]).touch()
        signal.alarm(1)
        while True:
            os.write(1, b"x" * 999 + b"\\n")
    """)
    job = lab.tpurun("--max-restarts 1", script, stdout=subprocess.PIPE)
    until((lab.folder / "attempt-1").exists, lambda: "the restart", timeout=30)
    job.popen.communicate(timeout=DEADLINE)
    job.finish(128 + signal.SIGALRM)


@pytest.mark.parametrize(("code", "expected"), [(0, 1), (7, 7)])
def test_a_full_disk_under_stdout_is_said_once_and_fails_the_exit_code(lab, code, expected):
    with open("/dev/full", "w") as full:
        job = lab.tpurun("", lab.script(NUMBERED), 5000, code, stdout=full).finish(expected)
    assert job.err.count("tpurun: cannot write to stdout: no space left on device\n") == 1


def test_a_full_disk_under_stderr_fails_the_exit_code(lab):
    with open("/dev/full", "w") as full:
        assert lab.tpurun("", lab.script(BOTH), stderr=full).finish(1).out == "[rank0]: out 0\n"


@pytest.mark.parametrize(
    ("flags", "name"), [("--tee 1", "0/stdout.log"), ("--duplicate-stdout-filters 0", "filtered_stdout.log")]
)
def test_a_log_file_that_cannot_grow_is_said_and_fails_the_exit_code(lab, flags, name):
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", TPURUN, "--log-dir", "logs", *flags.split()]
    job = lab.spawn(*limited, lab.script(NUMBERED), 100, 0, stdout=subprocess.PIPE)
    assert job.popen.communicate(timeout=DEADLINE)[0].count(b"\n") == 100
    assert job.finish(1).err.count(f"attempt_0/{name}: file too large") == 1
    assert job.err.endswith("the job succeeded, but some of its output is lost\n")


def test_an_endless_line_into_a_closed_pipe_is_harmless(lab):
    job = lab.tpurun("", lab.script(FLOOD), 64, "x" * 1000, stdout=subprocess.PIPE)
    job.popen.stdout.close()
    assert peak_mib_after_flood(lab) < 40
    assert job.finish().err == ""


def test_redirects_tee_and_filters_follow_torchrun(lab):
    flags = "--nproc-per-node 4 --log-dir logs --rdzv-id a/b -r 0:1 -t 1:3,3:3 --local-ranks-filter 0,1,2"
    job = lab.tpurun(f"{flags} --duplicate-stderr-filters 1,x,,y", lab.script(BOTH)).finish()
    assert sorted(job.out.splitlines()) == ["[default1]:out 1", "[rank2]: out 2"]
    [run] = (lab.folder / "logs").glob("a_b_*")
    errors = ["[default1]:err 1", "[rank0]: err 0", "[rank2]: err 2", f"tpurun: logs are in {run}"]
    assert sorted(without_cpu_warning(job.err)) == errors
    assert {str(path.relative_to(run / "attempt_0")): path.read_text() for path in run.rglob("*.log")} == {
        "0/stdout.log": "out 0\n",
        "1/stdout.log": "out 1\n",
        "1/stderr.log": "err 1\n",
        "3/stdout.log": "out 3\n",
        "3/stderr.log": "err 3\n",
        "filtered_stderr.log": "[default1]:err 1\n",
    }


def test_the_label_is_a_template(lab):
    flags = "--role w --log-line-prefix-template ${hostname}/$role_name/${rank}/${local_rank}/${x}|"
    assert lab.tpurun(flags, lab.script(BOTH)).finish().out == f"{socket.gethostname()}/w/0/0/${{x}}|out 0\n"


def test_a_redirected_traceback_still_reaches_the_summary(lab):
    job = lab.tpurun("-r 3", lab.script("raise OSError('out of sight')")).finish(1)
    assert "    OSError: out of sight\n" in job.err and "[rank0]" not in job.err
    assert "out of sight" in Path(job.expect("logs are in (.*)")[0], "attempt_0/0/stderr.log").read_text()


FAILING = """
    import os, sys
    rank = int(os.environ["RANK"])
    def table(label, odd):
        return f"{label}  ranks 0,1  all_reduce f32[4]\\n{label}  rank 2     all_reduce f32[{odd}]\\n"
    def write(text):
        sys.stderr.write(text)
        sys.stderr.flush()
    write("tpu_dist: #1 does not match\\n" + table("", 5) + "  the program's own\\n")
    write("tpu_dist.CollectiveMismatchError: #1 does not match\\n" + table("", 5))
    write("tpu_dist: #2 does not match\\n" + table("", 10 + rank))
    label = f"[rank{rank}]: "
    write(f"{label}tpu_dist.CollectiveMismatchError: #1 does not match\\n" + table(label, 5))
"""


def test_a_table_of_ranks_is_shown_once_and_nothing_else_is_lost(lab):
    script = lab.script(FAILING)
    err = lab.tpurun(f"--nproc-per-node 3 --tee 2 --log-dir {lab.folder / 'logs'}", script).finish().err
    # Once for the notices and the tracebacks, and once for each rank that prints an error that it has caught.
    assert err.count("f32[5]") == 1 + 3, err
    assert (err.count("does not match"), err.count("the program's own")) == (4 * 3, 3), err
    assert all(re.search(rf"f32\[4\]\n.*  rank 2 +all_reduce f32\[{odd}\]", err) for odd in (10, 11, 12)), err
    assert [log.read_text().count("f32[5]") for log in lab.folder.glob("logs/*/*/*/stderr.log")] == [3] * 3


def test_a_restarted_job_shows_its_table_again(lab):
    script = lab.script(r"raise SystemExit('tpu_dist: #1 does not match\n  rank 2  all_reduce f32[5]')")
    err = lab.tpurun("--max-restarts 1", script).finish(1).err
    assert err.count("f32[5]") == 2 and "does not match (see above)" in err, err
