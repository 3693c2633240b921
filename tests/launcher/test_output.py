"""Lines stay whole and labelled, and no reader can stall the job."""

import os
import pty
import re
import select
import socket
import subprocess
from pathlib import Path

from .harness import DEADLINE, until

BOTH = "import os, sys; r = os.environ['RANK']; print('out', r); print('err', r, file=sys.stderr)"
FLOOD = """
    import os, pathlib, sys, time
    for _ in range(int(sys.argv[1])):
        sys.stdout.write(sys.argv[2] * 1000)
    pathlib.Path("flooded").write_text(str(os.getppid()))
    while not os.path.exists("release"):
        time.sleep(0.02)
"""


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
    lines = job.popen.communicate(timeout=DEADLINE)[0].decode().splitlines()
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


def test_a_reader_that_has_stopped_costs_lines_but_not_the_job_or_memory(lab):
    job = lab.tpurun(
        "--tee 1 --log-dir logs", lab.script(FLOOD), 64, "x" * 999 + "\n", stdout=subprocess.PIPE
    )
    assert peak_mib_after_flood(lab) < 40
    job.finish().popen.stdout.close()
    assert re.search(r"dropped \d+ lines", job.err)
    assert [path.stat().st_size for path in lab.folder.glob("logs/*/attempt_0/0/stdout.log")] == [64_000_000]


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
    assert sorted(job.err.splitlines()) == errors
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
