"""Signals, grace periods, failures and what is left afterwards."""

import errno
import json
import os
import re
import signal
import socket
import stat
import sys
import time
from pathlib import Path

import pytest

from .harness import PUPPET, TPURUN, alive, all_gone, by_rank, column, listening

# A child, and a grandchild that has left the worker's session, environment and family.
FAMILY = """
    import os, subprocess, sys, time
    child = subprocess.Popen(["sleep", "600"])
    orphan = subprocess.check_output(["sh", "-c", "setsid env -i sleep 600 >/dev/null 2>&1 & echo $!"])
    print("family", os.getppid(), os.getpid(), child.pid, int(orphan))
    time.sleep(float(sys.argv[1]))
"""


def family(job):
    return [int(pid) for line in job.expect(r"family (.*)\n", 2) for pid in line.split()]


@pytest.mark.parametrize("victim", ["tpurun", "its process group", "its agent"])
def test_nothing_survives_a_sigkill(lab, victim):
    job = lab.tpurun("--nproc-per-node 2 --max-restarts 5", lab.script(FAMILY), 600, process_group=0)
    pids = family(job)
    assert all(map(alive, pids))
    os.kill({"tpurun": job.pid, "its process group": -job.pid, "its agent": pids[0]}[victim], signal.SIGKILL)
    all_gone([job.pid, *pids])
    assert job.out.count("family") == 2


def test_a_job_that_succeeds_leaves_no_process_and_no_file(lab):
    job = lab.tpurun("--nproc-per-node 2", lab.script(FAMILY), 0).finish()
    assert not any(map(alive, family(job)))
    assert job.err == "" and not list((lab.folder / "tmp").iterdir())


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_a_signal_is_forwarded_and_gives_the_exit_code(lab, name):
    script = lab.script(f"""
        import signal, sys, time
        signal.signal(signal.{name}, lambda *_: sys.exit(print("got {name}")))
        print("ready")
        time.sleep(600)
    """)
    number = getattr(signal, name)
    job = lab.tpurun(
        "--nproc-per-node 2 --max-restarts 3",
        script,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    job.expect("ready", 2)
    job.popen.send_signal(number)
    job.finish(128 + number)
    assert job.out.count(f"got {name}") == job.out.count("ready") == 2
    assert f"stopped by {name}" in job.err


def test_a_second_ctrl_c_cuts_the_grace_short(lab):
    job = lab.tpurun("--shutdown-timeout 600", PUPPET, "wait")
    lab.tell(job.workers(1)[0], "import signal; signal.signal(2, lambda *_: print('busy')); print('deaf')")
    job.expect("deaf")
    job.popen.send_signal(signal.SIGINT)
    job.expect("busy")
    time.sleep(0.5)
    job.popen.send_signal(signal.SIGINT)
    job.finish(130)


def test_nohup_is_respected(lab):
    job = lab.spawn("nohup", TPURUN, PUPPET, "wait")
    [worker] = job.workers(1)
    job.popen.send_signal(signal.SIGHUP)
    lab.tell(worker, "time.sleep(0.3); sys.exit()")
    job.finish()


def test_user_signals_reach_each_worker_once_and_the_job_goes_on(lab):
    script = lab.script("""
        import os, signal, subprocess, time
        loader = subprocess.Popen(["sleep", "600"])
        for number in signal.SIGUSR1, signal.SIGUSR2:
            signal.signal(number, lambda number, _: print("got", signal.Signals(number).name))
        print("ready")
        while not os.path.exists("release"):
            time.sleep(0.02)
        assert loader.poll() is None
    """)
    job = lab.tpurun("--nproc-per-node 2 --signals-to-handle SIGTERM,SIGUSR1", script)
    job.expect("ready", 2)
    for name in "SIGUSR1", "SIGUSR2":
        job.popen.send_signal(getattr(signal, name))
        job.expect(name, 2)
    lab.release()
    seen = re.findall(r"rank(\d).* got SIGUSR(\d)", job.finish().out)
    assert sorted(seen) == [("0", "1"), ("0", "2"), ("1", "1"), ("1", "2")]


@pytest.mark.parametrize(("path", "code"), [("signal", 143), ("failure", 5), ("restart", 0)])
def test_one_grace_period_on_every_path(lab, path, code):
    flags = f"--nproc-per-node 3 --shutdown-timeout 3 --max-restarts {int(path == 'restart')}"
    job = lab.tpurun(flags, PUPPET, "wait")
    saver, deaf, third = by_rank(job.workers(3))
    save = "lambda *_: (time.sleep(1), print('saved'), sys.exit())"
    for worker, handler in (saver, save), (deaf, "signal.SIG_IGN"):
        lab.tell(worker, f"import signal; signal.signal(signal.SIGTERM, {handler}); print('armed')")
    job.expect("armed", 2)
    start = time.monotonic()
    job.popen.terminate() if path == "signal" else lab.tell(third, "sys.exit(5)")
    all_gone([deaf["pid"]], timeout=20)
    assert time.monotonic() - start >= 3
    lab.release()
    job.finish(code)
    assert "[rank0]: saved" in job.out and "the grace period of 3 s is over: killing rank 1\n" in job.err


def test_the_child_of_a_wrapper_script_gets_the_grace_too(lab):
    script = lab.script("""
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print("saved"), sys.exit()))
        print("ready")
        time.sleep(600)
    """)
    job = lab.tpurun("--no-python", "sh", "-c", f"'{sys.executable}' -u '{script}'; true")
    job.expect("ready")
    job.popen.terminate()
    assert "saved" in job.finish(143).out


def test_the_first_failure_comes_first_even_if_it_exits_last(lab):
    script = lab.script("""
        import atexit, os, pathlib, time
        if os.environ["RANK"] == "2":
            atexit.register(lambda: (time.sleep(0.3), pathlib.Path("raised").touch(), time.sleep(0.3)))
            os.mkdir(os.environ["TPU_DIST_FLIGHT_DIR"])
            raise ValueError("the cause")
        while os.environ["RANK"] == "1" or not os.path.exists("raised"):
            time.sleep(0.02)
        raise ConnectionError("a consequence")
    """)
    summary = lab.tpurun("--nproc-per-node 3", script).finish(1).err.split("tpurun: the job failed: ")[1]
    assert re.match(r"rank 2 .*\n  first failure: rank 2 .*\n    Traceback", summary), summary
    assert re.search(
        r"ValueError: the cause\n .* later: rank 0 .* ConnectionError: a consequence\n$", summary
    )
    assert "rank 1" not in summary


@pytest.mark.parametrize(("label", "blamed"), [("[rank1]: ", 1), ("", 0)])
def test_a_rank_that_is_stopped_in_mid_exit_is_blamed_only_for_an_uncaught_exception(lab, label, blamed):
    job = lab.tpurun("--nproc-per-node 2", PUPPET, "wait")
    peer, slow = by_rank(job.workers(2))
    lab.tell(slow, f"print('{label}Traceback (most recent call last):', file=sys.stderr)")
    job.expect("Traceback")
    lab.tell(peer, "sys.exit(1)")
    assert f"first failure: rank {blamed}" in job.finish(1).err


def test_a_crash_is_named_by_its_signal(lab):
    script = lab.script("import os, sys; print('last words', file=sys.stderr); os.kill(os.getpid(), 9)")
    assert re.search(r"was killed by SIGKILL\n    last words\n", lab.tpurun("", script).finish(137).err)


def test_a_worker_that_cannot_start_fails_the_job(lab):
    os.chmod(script := lab.script("#!/absent/interpreter\n", "broken"), 0o755)
    assert f"could not start: {script}" in lab.tpurun("--no-python", script).finish(126).err


def test_the_error_file_of_record_is_reported_and_passed_on(lab):
    script = lab.script("""
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def train():
            raise KeyError("größe")
        try:
            train()
        finally:
            raise SystemExit(3)
    """)
    job = lab.tpurun("--log-dir logs", script, env={"TORCHELASTIC_ERROR_FILE": "own.json"}).finish(3)
    assert re.search(r"first failure.*in train.*KeyError: 'größe'", job.err, re.DOTALL)
    [theirs] = [json.loads(path.read_text()) for path in lab.folder.glob("logs/*/attempt_0/0/error.json")]
    ours = json.loads((lab.folder / "own.json").read_text())["message"]
    assert (ours["errorCode"], ours["message"]) == (3, theirs["message"]["message"])
    assert ours["extraInfo"]["py_callstack"] == theirs["message"]["extraInfo"]["py_callstack"]


@pytest.mark.parametrize(
    ("content", "shown"),
    [('{"message": "plain", "timestamp": 1}', "\n    plain\n"), ("{broken", ""), ('{"message": [1]}', "")],
)
def test_any_error_file_is_survived(lab, content, shown):
    script = lab.script(
        "import os, sys; open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w').write(sys.argv[1]); exit(4)"
    )
    assert f"exited with code 4{shown}" in lab.tpurun("", script, content).finish(4).err


FLIGHT = """
    import os, pathlib, time
    folder = pathlib.Path(os.environ["TPU_DIST_FLIGHT_DIR"])
    folder.mkdir(exist_ok=True)
    (folder.parent / f"ready-{os.environ['RANK']}").touch()
    while len(list(folder.parent.glob("ready-*"))) < 2:
        time.sleep(0.01)
    if os.environ["RANK"] == "1":
        time.sleep(0.2)
        (folder / "rank-1.json").write_text("{}")
    raise SystemExit(1)
"""


@pytest.mark.parametrize("report_works", [True, False])
def test_ranks_get_a_moment_to_write_flight_records_which_are_explained(lab, report_works):
    explain = "import os, sys; print(sys.argv[1], os.listdir(sys.argv[2]))"
    lab.script(explain if report_works else "exit(1)", "site/tpu_dist.py")
    job = lab.tpurun("--nproc-per-node 2", lab.script(FLIGHT), env={"PYTHONPATH": "site"}).finish(1)
    folder = Path(job.expect("flight records are in (.*)")[0])
    assert (folder / "rank-1.json").exists() and stat.S_IMODE(folder.parent.stat().st_mode) == 0o700
    assert ("  report ['rank-1.json']" in job.err) == report_works


def test_old_records_in_the_users_folder_are_left_alone(lab):
    os.utime(old := lab.script("{}", "mine/rank-0.json"), (1, 1))
    job = lab.tpurun("", lab.script("exit(1)"), env={"TPU_DIST_FLIGHT_DIR": "mine"}).finish(1)
    assert os.path.exists(old) and "flight" not in job.err


def test_each_attempt_has_its_own_secret_and_folders(lab):
    job = lab.tpurun("--nproc-per-node 2 --max-restarts 1", PUPPET, "wait")
    first = job.workers(2)
    assert not os.path.exists(first[0]["TPU_DIST_FLIGHT_DIR"])
    lab.tell(first[0], "sys.exit(1)")
    second = job.workers(4)[2:]
    assert not any(alive(worker["pid"]) for worker in first)
    assert column(second, "TORCHELASTIC_RESTART_COUNT") == ["1", "1"]
    for name in "TPU_DIST_JOB_SECRET", "TPU_DIST_FLIGHT_DIR":
        assert first[0][name] == first[1][name] != second[0][name] == second[1][name]
    assert re.fullmatch("[0-9a-f]{64}", first[0]["TPU_DIST_JOB_SECRET"])


@pytest.mark.parametrize("flags", ["", "--standalone", "--master-addr 0.0.0.0", "--rdzv-backend c10d"])
def test_the_store_port_is_held_from_the_start_and_only_on_loopback(lab, flags):
    [worker] = lab.tpurun(flags, PUPPET, "wait").workers(1)
    assert worker["MASTER_ADDR"] == "127.0.0.1" and listening(worker["MASTER_PORT"]) == ["0100007F"]
    with pytest.raises(OSError) as error:
        socket.create_server(("127.0.0.1", int(worker["MASTER_PORT"])))
    assert error.value.errno == errno.EADDRINUSE


def test_a_port_in_use_is_named(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        lab.tpurun(f"--master-port {port}").refused(f"cannot listen on 127.0.0.1:{port}", code=1)


def test_workers_inherit_stdin_and_nothing_else(lab):
    probe = "cat; ulimit -Sn; ls /proc/self/fd | wc -l; grep -E '^Sig(Blk|Ign)' /proc/self/status"
    outputs = []
    for launcher in [], [TPURUN, "--no-python"]:
        with open(lab.script("typed\n", "input")) as typed:
            job = lab.spawn(
                "sh", "-c", 'ulimit -Sn 500; exec "$@"', "sh", *launcher, "sh", "-c", probe, stdin=typed
            )
        outputs.append(job.finish().out.replace("[rank0]: ", ""))
    assert outputs[0] == outputs[1] and outputs[0].startswith("typed\n500\n")


def test_a_traceback_that_a_worker_survived_is_not_blamed(lab):
    job = lab.tpurun("--nproc-per-node 2", PUPPET, "wait")
    survivor, culprit = by_rank(job.workers(2))
    logged = "print('Traceback (most recent call last):\\nOSError: retried', file=sys.stderr)"
    lab.tell(survivor, f"import signal; signal.signal(15, lambda *_: sys.exit(143)); {logged}")
    job.expect("retried")
    lab.tell(culprit, "raise KeyError('the cause')")
    assert re.search(r"first failure: rank 1.*KeyError: 'the cause'", job.finish(1).err, re.DOTALL), job


def test_a_debug_log_into_a_closed_pipe_is_harmless(lab):
    reader, writer = os.pipe()
    os.close(reader)
    job = lab.tpurun(
        "--nproc-per-node 2", lab.script(FAMILY), 0, env={"TPU_DIST_LOG": "debug"}, stderr=writer
    )
    os.close(writer)
    assert not any(map(alive, family(job.finish())))
