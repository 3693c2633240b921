"""How the package starts, and what it says when it cannot."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pool import BIN, fresh_world, own_shared_memory, run_job

HERE = Path(__file__).parent


def run(*command, timeout=400, **env):
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env={**os.environ, **env})


def test_importing_the_core_first_still_gives_our_backend_and_no_noise():
    code, output = run_job("--virtual", "v5p:1x2x1", HERE / "jobs.py", "core_first")
    # torch's store complains where loopback has no name.
    lines = sorted(line for line in output.splitlines() if "hostname of the client socket" not in line)
    assert (code, lines) == (0, [f"[rank{rank}]: sum=3 backend=tpu_dist device_calls=1" for rank in range(2)])


def test_a_program_with_no_tpu_is_left_alone():
    program = """
import sys, torch, torch.distributed as dist
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend_config(), sorted(name for name in sys.modules if name.startswith("tpu_dist")))
"""
    done = run(sys.executable, "-c", program, GLOO_SOCKET_IFNAME="lo")
    assert done.stdout == "cpu:gloo ['tpu_dist', 'tpu_dist._autoload']\n", done.stderr


def test_too_little_shared_memory_says_what_to_do():
    small = own_shared_memory("64k")
    done = run(
        *small, BIN / "tpurun", "--nproc-per-node", "2", HERE / "jobs.py", "one_sum", BACKEND="tpu_dist"
    )
    assert done.returncode == 1
    assert re.search(
        r"cannot get 1032 KiB of shared memory in /dev/shm.*--shm-size.*TPU_DIST_SHM_DIR", done.stderr
    )


def wrong_settings():
    with (
        pytest.raises(ValueError, match="use one of off, compile, dispatch"),
        fresh_world(TPU_DIST_HANDSHAKE="on"),
    ):
        pass
    with fresh_world(TORCH_TPU_SPMD_HANDSHAKE_STAGE="DISPATCH_STAGE"):
        assert dist.group.WORLD._get_backend(torch.device("cpu")).world.native.handshake == "dispatch"
    differing = "host" if os.environ["RANK"] == "2" else "vote"
    with (
        pytest.raises(ValueError, match=r"has .*TPU_DIST_SUBGROUPS"),
        fresh_world(TPU_DIST_SUBGROUPS=differing),
    ):
        pass


def test_settings_are_checked_and_must_agree(ranks):
    ranks.run(wrong_settings)


def test_doctor_passes():
    healthy = run(BIN / "tpu-dist", "doctor")
    assert healthy.returncode == 0 and re.search(r"ok +virtual job", healthy.stdout), healthy.stdout


def test_bench_verifies_every_peer(tmp_path):
    arguments = [
        "--peers",
        "gloo",
        "mpich",
        "--sizes",
        "8,4K",
        "--seconds",
        "0.01",
        "--json",
        tmp_path / "rows",
    ]
    done = run(BIN / "tpu-dist", "bench", *arguments)
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    assert done.stdout.count(" yes") == len(rows) == 10, done.stderr
    assert all(set(row["seconds"]) == {"tpu_dist", "gloo", "mpich", "copy"} for row in rows)


NOT_PASSED = {
    "test_ddp_logging_data_cpu": "torch logs every Python backend's name as 'custom'",
    "test_monitored_barrier_gloo_rank_0_timeout": "a timeout of zero means none here",
    "test_sparse_all_reduce_sum": "sparse tensors are refused",
}


@pytest.mark.timeout(1600)
def test_pytorchs_own_suite():
    done = run(sys.executable, HERE / "pytorch_suite.py", "tpu_dist", timeout=1500)
    outcomes = json.loads(done.stdout.splitlines()[-1])
    failed = {name: outcome for name, outcome in outcomes.items() if outcome not in ("passed", "skipped")}
    assert failed.keys() == NOT_PASSED.keys(), failed
    assert list(outcomes.values()).count("passed") == 87


def test_the_cores_caches_are_reused_and_kept_apart_by_slice(tmp_path):
    name = f"tpu-dist-test-{os.getpid()}"
    shared = Path("/dev/shm/torch_tpu_cache", name)
    env = {"TORCH_TPU_TIER2_COMPILATION_CACHE": name, "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": str(tmp_path)}

    def stored_after_a_job_on(slice_name):
        try:
            code, output = run_job("--virtual", slice_name, HERE / "jobs.py", "cached", env=env)
            assert (code, output.count("result=[1.0, 9.0, 25.0]")) == (0, 2), output
            entries = [path.relative_to(shared) for path in shared.rglob("*.bin")]
            assert entries
            return {entry: (tmp_path / entry).stat().st_mtime_ns for entry in entries}
        finally:
            shutil.rmtree(shared, ignore_errors=True)

    first = stored_after_a_job_on("v5p:1x2x1")
    assert stored_after_a_job_on("v5p:1x2x1") == first
    assert stored_after_a_job_on("v4:1x2x1").keys().isdisjoint(first)
