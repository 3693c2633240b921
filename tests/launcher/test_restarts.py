"""Which failures are restarted, and when."""

import time

import pytest

from .harness import SPEAKER, events
from .test_rendezvous import Job

USES_STORE = """import os, socket
store = socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]), 60)
store.sendall(bytes.fromhex("00cef7853c0d00000000"))
store.recv(4)
"""
JOINS = f"import runpy; rank = runpy.run_path({SPEAKER!r})\n"


@pytest.mark.parametrize(
    ("script", "code", "starts", "why"),
    [
        ("def broken(:", 1, 1, "the script does not compile"),
        ("if True:\npass", 1, 1, "the script does not compile"),
        ("import broken", 1, 1, "the script does not compile"),
        ("raise SystemExit(78)", 78, 1, "--no-restart-on names code 78"),
        ("import absent", 1, 2, "it failed twice in the same way before its first collective"),
        (JOINS + USES_STORE + "{}['lr']", 1, 2, "it failed twice in the same way"),
        (JOINS + "rank['step'](); {}['lr']", 1, 3, None),
        (USES_STORE + "{}['lr']", 1, 3, None),
        ("import os; {}[os.getpid()]", 1, 3, None),
        ("raise ConnectionRefusedError", 1, 3, None),
        ("raise SystemExit('no data')", 1, 3, None),
        ("import os; os.kill(os.getpid(), 9)", 137, 3, None),
    ],
)
def test_a_failure_that_would_come_again_is_not_restarted(lab, script, code, starts, why):
    lab.script("def broken(:", "broken.py")
    job = lab.tpurun("--max-restarts 2 --no-restart-on 2,78 --log-dir logs", lab.script(script)).finish(code)
    assert len(events(job, "start")) == starts, job
    assert (f"the job is not restarted: {why}" if why else "has used its 2 restarts") in job.err


def test_restarts_back_off_and_a_signal_ends_the_wait(lab):
    job = lab.tpurun("--max-restarts 9 --log-dir logs --no-python", "false")
    job.expect("backing off for 4 s")
    job.popen.terminate()
    signalled = time.time()
    job.finish(143)
    assert [event["delay_seconds"] for event in events(job, "restart")] == [0, 1, 2, 4]
    starts = [event["time"] for event in events(job, "start")]
    assert starts[2] - starts[1] >= 1 and starts[3] - starts[2] >= 2 and starts[-1] < signalled


def test_a_host_that_is_the_cause_twice_gives_way_to_a_spare(lab):
    job = Job(lab, "--nnodes 2 --max-restarts 2 --rdzv-id spares")
    good, bad = job.host(), job.host()
    bad.workers(1)
    spare = job.host()
    spare.expect("waiting for a place in the job")
    for attempt in 0, 1:
        lab.tell(bad.workers(attempt + 1)[attempt], "sys.exit(3)")
    assert spare.workers(1)[0]["TORCHELASTIC_RESTART_COUNT"] == "2"
    lab.release()
    assert "gives way to a spare" in good.finish().err and bad.finish().out.count("started") == 2


@pytest.mark.parametrize("spare_fails", [False, True])
def test_an_early_exception_of_one_host_is_tried_on_the_spare(lab, spare_fails):
    job = Job(lab, "--nnodes 2 --max-restarts 5 --rdzv-id spares")
    good, bad = job.host(), job.host()
    bad.workers(1)
    spare = job.host()
    spare.expect("waiting for a place in the job")
    for attempt in 0, 1:
        lab.tell(bad.workers(attempt + 1)[attempt], "open('absent')")
    [worker] = spare.workers(1)
    lab.tell(worker, "open('absent')") if spare_fails else lab.release()
    assert ("failed twice in the same way" in good.finish(int(spare_fails)).err) == spare_fails


def test_a_notice_between_two_equal_exceptions_breaks_their_series(lab):
    job = lab.tpurun("--max-restarts 5", SPEAKER, "wait")
    for attempt, order in enumerate(["{}[1]", "send(stopping={'step': 7}); sys.exit(99)", "{}[1]", "exit()"]):
        lab.tell(job.workers(attempt + 1)[attempt], order)
    assert "restart 2 of 5" in job.finish().err


@pytest.mark.parametrize("flag", ["--hang-timeout", "--no-restart-on"])
def test_hosts_must_agree(lab, flag):
    job = Job(lab, "--nnodes 2")
    for host in job.host(), job.host(f"{flag} 9"):
        host.refused("hosts disagree", flag, code=1)


@pytest.mark.parametrize(
    "flags",
    [
        "--hang-timeout 10m",
        "--hang-timeout nan",
        "--no-restart-on 0",
        "--no-restart-on 2,,256",
        "--metrics-address 127.0.0.1",
        "--metrics-address here --metrics-port 0",
    ],
)
def test_a_bad_value_is_refused(lab, flags):
    lab.tpurun(flags).refused(flags.split()[0])
