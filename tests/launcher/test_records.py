"""Flight records outlive their attempt and their job, and never mix with another's."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .harness import PUPPET, TPURUN, require

# Fails in its first attempts, in which the last rank makes another call.
JOB = """
    import os, sys
    import torch, torch.distributed as dist, tpu_dist
    dist.init_process_group("tpu_dist")
    attempt, size, failures = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), *map(int, sys.argv[1:])
    is_odd = attempt < failures and dist.get_rank() == dist.get_world_size() - 1
    dist.all_reduce(torch.ones(size + attempt + 100 * is_odd))
    print("saved", tpu_dist.save_flight_record())
"""


def report(lab, *arguments):
    return lab.spawn(sys.executable, "-m", "tpu_dist", "report", *arguments)


def test_the_records_of_every_attempt_are_kept_though_the_job_succeeds(lab):
    job = lab.tpurun("--nproc-per-node 2 --max-restarts 1", lab.script(JOB), 10, 1).finish()
    saved = [Path(path) for path in job.expect("saved (.*)", 2)]
    assert [json.loads(path.read_text().splitlines()[1])["call"] for path in saved] == [
        "all_reduce sum f32[11]"
    ] * 2
    assert f"tpurun: flight records are in {saved[0].parent}\n" in job.err
    [failed] = job.expect("the flight records of attempt 0 are in (.*)")
    assert re.search(r"diverged.*f32\[10\].*f32\[110\]", report(lab, failed).finish().out, re.S)
    assert sorted(path.name for path in (lab.folder / "tmp").glob("tpurun_*/*")) == ["flight_0", "flight_1"]


def test_jobs_and_attempts_that_share_a_folder_lose_nothing_and_do_not_mix(lab):
    script, env = lab.script(JOB), {"TPU_DIST_FLIGHT_DIR": "mine"}
    lab.tpurun("--nproc-per-node 3", script, 50, 0, env=env).finish()
    job = lab.tpurun("--nproc-per-node 2 --max-restarts 1", script, 10, 2, env=env).finish(1)
    latest = report(lab, "mine").finish().out
    for diagnosis in job.err.split("tpurun: flight records are in mine")[1], latest:
        assert "records of 2 of 2 ranks" in diagnosis and "f32[11]" in diagnosis, diagnosis
        assert "f32[10]" not in diagnosis and "f32[50]" not in diagnosis, diagnosis
    earlier, oldest = re.search(r"newest first: (\w+), (\w+)\.", latest).groups()
    assert f"of attempt 0 are in mine, for --attempt {earlier[:16]}\n" in job.err
    assert re.search(r"2 of 2.*f32\[110\]", report(lab, "mine", "--attempt", earlier).finish().out, re.S)
    assert re.search(r"3 of 3.*agree.*f32\[50\]", report(lab, "mine", "--attempt", oldest).finish().out, re.S)
    unknown = report(lab, "mine", "--attempt", "absent")
    assert unknown.popen.wait(60) != 0 and oldest in unknown.err


def test_the_records_of_two_worlds_of_one_attempt_do_not_mix(lab):
    script = lab.script("""
        import torch, torch.distributed as dist, tpu_dist
        for size in 11, 22:
            dist.init_process_group("tpu_dist")
            dist.all_reduce(torch.ones(size))
            if size == 11 or dist.get_rank() == 0:
                tpu_dist.save_flight_record()
            dist.barrier()
            dist.destroy_process_group()
    """)
    [folder] = lab.tpurun("--nproc-per-node 2", script).finish().expect("flight records are in (.*)")
    latest = report(lab, folder).finish().out
    assert "records of 1 of 2 ranks" in latest and "diverged" not in latest and "f32[11]" not in latest
    first = report(lab, folder, "--attempt", re.search(r"newest first: (\w+)", latest)[1]).finish().out
    assert "records of 2 of 2 ranks" in first and "f32[11]" in first


def test_a_virtual_job_compiles_with_an_unwritable_tmpdir(lab):
    script = lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group()
        dist.all_reduce(value := torch.tensor([dist.get_rank() + 1.0]).to("tpu"))
        print(value.item())
    """)
    env = {"TMPDIR": "/proc/absent", "TORCH_DEVICE_BACKEND_AUTOLOAD": None}
    assert lab.tpurun("--virtual v5p:1x2x1", script, env=env).finish().out.count("3.0") == 2


def test_a_record_that_another_job_writes_meanwhile_blames_nobody(lab):
    job = lab.tpurun("", PUPPET, "wait", env={"TPU_DIST_FLIGHT_DIR": "mine"})
    [worker] = job.workers(1)
    header = {"format": 1, "attempt": "theirs", "rank": 0, "failure": "lost", "at_fault": [5]}
    lab.script(json.dumps(header), "mine/rank-0.json")
    lab.tell(worker, "sys.exit('lost')")
    assert "at fault" not in job.finish(1).err and "flight" not in job.err


def test_a_job_that_asks_for_no_files_runs_with_no_temporary_folder(lab):
    job = lab.tpurun("", env={"TMPDIR": "/proc/absent"}).finish()
    assert job.workers(1)[0]["TPU_DIST_FLIGHT_DIR"].startswith("/tmp/tpurun_") and job.err == ""
    lab.tpurun("--log-dir /proc/absent").refused("cannot make a log folder in /proc/absent")


def test_nor_does_it_need_any_other(lab):
    # The test's own files may be under /tmp, so that is made read-only, not hidden.
    read_only = "mount --bind /tmp /tmp && mount -o remount,bind,ro /tmp"
    alone = [require("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*alone, read_only], capture_output=True, timeout=30).returncode:
        pytest.skip("no privilege to make a mount namespace")
    command = [*alone, f'{read_only} && exec "$@"', "sh", TPURUN]
    env = {"TMPDIR": None, **lab.fake_virtual_slice()}
    job = lab.spawn(*command, "--virtual", "v5e:1x1", PUPPET, env=env).finish()
    assert "workers get none" in job.err and job.workers(1)[0]["TORCHELASTIC_ERROR_FILE"] == ""
    lab.spawn(*command, "--tee", "1", PUPPET, env=env).refused("cannot make a log folder in /tmp")
