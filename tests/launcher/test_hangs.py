"""Jobs that make no progress, and the stacks of ranks that tpurun stops."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from .harness import SPEAKER, by_rank, events
from .test_rendezvous import Job

STALLED = "no rank has made progress"


def test_a_stall_of_all_hosts_shows_stacks_once_and_the_job_goes_on(lab):
    env = {"TPU_DIST_HANG_WARNING": 2}
    job = Job(lab, "--nnodes 2 --nproc-per-node 2 --log-dir logs", env=env, program=SPEAKER)
    hosts = [job.host(), job.host()]
    workers = by_rank(hosts[0].workers(2) + hosts[1].workers(2))
    lab.tell(workers[1], "state['stack'] = None")
    lab.tell(workers[3], "state['stack'] = 'elsewhere'; state['is_training'] = True")
    # A loaded machine may have stalled at the start.
    time.sleep(4)
    before = [host.err.count(STALLED) for host in hosts]
    time.sleep(3)
    assert [host.err.count(STALLED) for host in hosts] == before
    lab.tell(workers[3], "state['is_training'] = False")
    for host in hosts:
        host.expect("  rank 1:\n    no answer\n  rank 3:\n    elsewhere\n  ranks 0,2:\n    in the loader\n")
    time.sleep(3)
    lab.release()
    assert [host.finish().err.count(STALLED) - 1 for host in hosts] == before
    folder = Path(hosts[1].expect("this host's stacks and flight records are in (.*)")[0])
    assert "rank 3:\nelsewhere\n" in (folder / "stacks.txt").read_text()
    assert not events(hosts[0], "hang")[-1]["is_fatal"]


def test_a_hang_timeout_is_a_failure_that_restarts_though_the_rank_prints(lab):
    job = lab.tpurun("--hang-timeout 3 --max-restarts 1 --log-dir logs", SPEAKER, "wait")
    lab.tell(job.workers(1)[0], "step()\nwhile True: print('retrying'); time.sleep(0.1)")
    job.finish(1).expect(
        rf"restart 1 of 1: {STALLED} for 3 s \(--hang-timeout\)\n.*\n +rank 0:\n +in the loader"
    )
    assert f"the job failed: {STALLED}" in job.err and job.out.count("asked dump_after_fault") == 2
    assert [event["event"] for event in events(job)] == [
        *["start", "hang", "failure", "restart"],
        *["start", "hang", "failure", "end"],
    ]


def test_output_a_reader_that_stalls_and_a_suspension_are_no_hang(lab):
    def start(script, **options):
        return lab.tpurun("--hang-timeout 3 --no-python", "bash", "-c", script, **options)

    # They print from the first moment, so that a slow start of one is no hang of another.
    chatter = "echo ids $BASHPID $PPID; until [ -e {} ]; do echo; sleep 0.1; done; "
    chatter += "until [ -e release ]; do sleep 0.1; done"
    printing, suspended, frozen = (start(chatter.format(end)) for end in ("release", "stopped", "stopped"))
    unread = start("yes line | head -n 2000000", stdout=subprocess.PIPE)
    pids = [int(suspended.expect(r"ids (\d+)")[0]), int(frozen.expect(r"ids \d+ (\d+)")[0])]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        (lab.folder / "stopped").touch()
        time.sleep(5)
        lab.release()
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert unread.popen.communicate(timeout=60)[0].count(b"line") == 2_000_000
    assert [job.finish().err for job in (printing, suspended, frozen, unread)] == [""] * 4


def test_a_silent_worker_that_never_connects_can_hang_too(lab):
    job = lab.tpurun("--hang-timeout 0.5 --no-python", "sleep", 600)
    assert job.finish(1).err.endswith(f"the job failed: {STALLED} for 0.5 s (--hang-timeout)\n")


def test_the_stacks_after_a_fault_are_brief_and_follow_its_cause(lab):
    job = lab.tpurun("--nproc-per-node 3", SPEAKER, "wait")
    workers = by_rank(job.workers(3))
    for worker in workers[:2]:
        lab.tell(worker, "state['stack'] = 'Main:' + '\\n  frame 1' * 50; print('deep')")
    job.expect("deep", 2)
    lab.tell(workers[2], "raise KeyError('the cause')")
    job.finish(1).expect(
        "KeyError: 'the cause'\n  the ranks that tpurun stopped were here:\n    ranks 0,1:\n"
    )
    whole = Path(job.expect("whole stacks are in (.*)")[0]).read_text()
    assert job.err.count("frame ") < 10 and whole.count("frame ") == 50 and "flight records" not in job.err


@pytest.mark.parametrize("end", ["SIGTERM", "--hang-timeout"])
def test_real_ranks_that_hang_in_their_loaders_leave_stacks_and_records(lab, end):
    script = lab.script("""
        import time, torch, torch.distributed as dist, tpu_dist
        def collate(items):
            time.sleep(600 * (items == [3]))
            return torch.ones(2)
        batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=collate))
        next(batches), dist.init_process_group("tpu_dist")
        print("joined")
        for batch in batches:
            dist.all_reduce(batch)
    """)
    # Output is progress while torch is imported and the loader starts.
    start = f"(while [ ! -e begun ]; do echo; sleep 0.5; done) & exec {sys.executable} -u {script}"
    flags = "--nproc-per-node 2 --no-python" + " --hang-timeout 8" * (end != "SIGTERM")
    job = lab.tpurun(flags, "sh", "-c", start, env={"TPU_DIST_HANG_WARNING": 4})
    job.expect("joined", 2)
    (lab.folder / "begun").touch()
    job.expect(r"the job (goes on|fails after).*\n  ranks 0,1:\n.*\n.*worker.py.*, line 9 in <module>")
    if end == "SIGTERM":
        job.popen.terminate()
    summary = job.finish(143 if end == "SIGTERM" else 1).err.split("whole stacks are in")[1]
    assert re.search(
        r"ranks 0,1:\n(.*\n)?.*worker.py.*, line 9 in.*records of 2 of 2 ranks", summary, re.S
    ), job


def test_output_is_progress_again_once_the_group_is_destroyed(lab):
    script = lab.script("""
        import time, torch.distributed as dist, tpu_dist
        dist.init_process_group("tpu_dist")
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(6)
    """)
    start = f"(while :; do echo; sleep 0.2; done) & exec {sys.executable} {script}"
    lab.tpurun("--hang-timeout 4 --no-python", "sh", "-c", start).finish()


def test_what_a_successful_worker_leaves_behind_is_no_hang(lab):
    job = lab.tpurun(
        "--hang-timeout 2 --shutdown-timeout 2 --no-python", "sh", "-c", "trap '' TERM; sleep 60 &"
    )
    assert "what the workers left behind" in job.finish().err


def test_what_is_no_message_costs_only_its_own_connection(lab):
    job = lab.tpurun("--nproc-per-node 2", SPEAKER, "wait")
    first, second = by_rank(job.workers(2))
    lab.script(
        """
        import contextlib, os, socket
        hello = b'{"hello": {"local_rank": 0}}\\n'
        for words in b"nonsense\\n", hello.replace(b"0", b"9"), hello + b"x" * 2_000_000:
            with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(ConnectionError):
                link.settimeout(60)
                link.connect("\\0" + os.environ["TPU_DIST_SUPERVISOR"])
                link.sendall(words)
                assert link.recv(1) == b""
        print("dropped")
        """,
        "helper.py",
    )
    lab.tell(first, "runpy.run_path('helper.py')")
    job.expect("dropped")
    lab.tell(second, "sys.exit(3)")
    job.finish(3).expect("rank 0:\n +in the loader")
