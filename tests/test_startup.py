"""How the package starts, and what it says when it cannot."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pool import BIN, Pool, fresh_world, own_shared_memory, run_job
from tpu_dist import _core_cache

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
    assert done.stdout == "cpu:gloo ['tpu_dist', 'tpu_dist._autoload', 'tpu_dist._environment']\n", (
        done.stderr
    )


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
        pytest.raises(ValueError, match="TPU_DIST_HANDSHAKE must be one of off, compile, dispatch"),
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


class FolderStore(dist.Store):
    """A store in Python, with no more methods than it must have."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def path(self, key):
        return self.folder / key.replace("/", ":")

    def set(self, key, value):
        (draft := self.folder / str(os.getpid())).write_bytes(value)
        draft.rename(self.path(key))

    def get(self, key):
        return self.path(key).read_bytes()

    def check(self, keys):
        return all(self.path(key).exists() for key in keys)


def join(store, rank, size=4, timeout=120):
    # torch's prefix for the keys is a count of groups, in which it includes those that failed.
    dist.distributed_c10d._world.group_count = 0
    dist.init_process_group(
        "tpu_dist", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )


def leave():
    rank = dist.get_rank()
    dist.destroy_process_group()
    return rank


def through_every_store(folder, port):
    rank, tcp = leave(), dist.TCPStore("127.0.0.1", port)
    prefixed = dist.PrefixStore("outer", dist.PrefixStore("inner", tcp))
    for store in tcp, prefixed, dist.FileStore(str(folder / "file"), 4), FolderStore(folder):
        # The second time, the others find the keys of the first while they wait for rank 0.
        for late in 3, 0:
            time.sleep(0.1 * (rank == late))
            join(store, rank)
            dist.all_reduce(total := torch.tensor(rank))
            assert total == 6
            leave()
    for store in [dist.HashStore()] * 2:
        join(store, 0, size=1)
        leave()


def test_ranks_meet_through_every_store_again_and_again(ranks, tmp_path):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    ranks.run(through_every_store, tmp_path, server.port)


def in_vain(port):
    index, store = leave(), dist.TCPStore("127.0.0.1", port)
    time.sleep(0.3 * (index == 3))
    with pytest.raises(dist.DistError, match="rank 3 did not join the job within 1s") as error:
        join(dist.PrefixStore("twice", store), min(index, 2), timeout=1)
    # Rank 0, a leader and a leaf; and two that wait for a rank 0.
    for prefix, present in ("late", index < 3), ("early", index > 1):
        if present:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                join(dist.PrefixStore(prefix, store), index, timeout=600)
    dist.distributed_c10d._world.group_count = 0
    return "has joined as rank 2" in str(error.value)


def test_a_wait_for_ranks_names_the_missing_and_the_duplicate_and_ends_on_ctrl_c(ranks):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    assert sorted(ranks.run(in_vain, server.port)) == [False, False, False, True]


def comes_late(port, late):
    rank, store = leave(), dist.TCPStore("127.0.0.1", port)
    time.sleep(1.5 * (rank == late))
    join(store, rank)


@pytest.mark.parametrize("late", [0, 3])
def test_ranks_that_wait_do_not_poll_a_tcp_store(ranks, late):
    server, answers = dist.TCPStore("127.0.0.1", 0, is_master=True), []

    def copy(source, target, log):
        with contextlib.suppress(OSError), target:
            while data := source.recv(1 << 16):
                log.append(data)
                target.sendall(data)

    def relay(listener):
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))
                for way in (near, far, []), (far, near, answers):
                    way[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=copy, args=way, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        ranks.run(comes_late, listener.getsockname()[1], late)
        listener.shutdown(socket.SHUT_RDWR)
    assert len(answers) < 80


NOT_PASSED = {
    "test_ddp_logging_data_cpu": "torch logs every Python backend's name as 'custom'",
    "test_monitored_barrier_gloo_rank_0_timeout": "a timeout of zero means none here",
    "test_sparse_all_reduce_sum": "sparse tensors are refused",
}


@pytest.mark.timeout(1600)
@pytest.mark.long
def test_pytorchs_own_suite():
    done = run(sys.executable, HERE / "pytorch_suite.py", "tpu_dist", timeout=1500)
    outcomes = json.loads(done.stdout.splitlines()[-1])
    failed = {name: outcome for name, outcome in outcomes.items() if outcome not in ("passed", "skipped")}
    assert failed.keys() == NOT_PASSED.keys(), failed
    assert list(outcomes.values()).count("passed") == 87


def suite_on_tpu(folder, left_out):
    import pytorch_suite_on_tpu as suite

    return {name: suite.outcome(name, folder) for name in suite.names() if name not in left_out}


def test_pytorchs_own_suite_on_tpu_tensors(tmp_path):
    (tmp_path / "test_dir").mkdir()
    with contextlib.closing(Pool(2, "--virtual", "v5p:1x2x1")) as pool:
        first, second = pool.run(suite_on_tpu, str(tmp_path), list(NOT_PASSED), timeout=800)
    outcomes = {name: {first[name], second[name]} - {"skipped", "no tpu tensor"} for name in first}
    assert {name: found for name, found in outcomes.items() if found - {"passed"}} == {}
    assert sum(map(bool, outcomes.values())) == 69


def test_the_cores_caches_are_reused_and_kept_apart_by_slice(tmp_path):
    name = f"tpu-dist-test-{os.getpid()}"
    shared = Path("/dev/shm/torch_tpu_cache", name)
    env = {"TORCH_TPU_TIER2_COMPILATION_CACHE": name, "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": str(tmp_path)}

    # Or the core compiles while it fetches, in case the fetch is slow.
    env["TORCH_TPU_INTERNAL_TIER3_COMPILATION_CACHE_LOCAL_BACKUP_TASK"] = "0"
    compiled = []

    def stored_after_a_job_on(slice_name):
        try:
            code, output = run_job("--virtual", slice_name, HERE / "jobs.py", "cached", env=env)
            assert (code, output.count("result=[1.0, 9.0, 25.0]")) == (0, 2), output
            entries = [path.relative_to(shared) for path in shared.rglob("*.bin")]
            assert entries
            compiled.append(output.count("modules compiled: 1"))
            return {entry: (tmp_path / entry).stat().st_mtime_ns for entry in entries}
        finally:
            shutil.rmtree(shared, ignore_errors=True)

    first = stored_after_a_job_on("v5p:1x2x1")
    assert stored_after_a_job_on("v5p:1x2x1") == first
    assert stored_after_a_job_on("v4:1x2x1").keys().isdisjoint(first)
    assert compiled == [1, 0, 1], "one rank compiles our module for both, and a restart finds it"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's folder")
def test_a_second_user_gets_a_cache_of_its_own():
    # The job has no privilege, so the first user's folders are closed to it.
    script = """
    mount -t tmpfs none /dev/shm && mkdir -p /dev/shm/torch_tpu_cache/default && chown -R 12345 /dev/shm/* &&
    setpriv --bounding-set=-all --inh-caps=-all "$@" && stat -c '%a %n' /dev/shm/*
    """
    job = [BIN / "tpurun", "--virtual", "v5p:1x2x1", HERE / "jobs.py", "cached"]
    done = run("unshare", "--mount", "sh", "-c", script, "sh", *job)
    assert (done.returncode, done.stdout.count("result=[1.0, 9.0, 25.0]")) == (0, 2), done.stderr
    assert done.stdout.count("modules compiled: 1") == 1, "the ranks still share a cache"
    assert "700 /dev/shm/torch_tpu_cache-default-0\n" in done.stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's folder")
@pytest.mark.parametrize(
    ("theirs", "chosen"),
    [
        ([], "mine"),
        (["cache/mine"], "mine-0"),
        (["cache/mine/0123"], "mine-0"),
        (["cache/mine", "cache/mine-0"], "../cache-mine-0"),
        (["cache/mine", "cache/mine-0", "cache-mine-0"], "disabled"),
    ],
)
def test_no_cache_folder_of_another_user_is_used(tmp_path, monkeypatch, theirs, chosen):
    monkeypatch.setattr(_core_cache, "ROOT", tmp_path / "cache")
    monkeypatch.setenv(_core_cache.VARIABLE, "mine")
    for folder in theirs:
        (tmp_path / folder).mkdir(parents=True)
        os.chown(tmp_path / folder, 12345, -1)
    # A child process chooses again.
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            _core_cache.keep_users_apart()
            assert os.environ[_core_cache.VARIABLE] == chosen
    assert ["compiles for itself" in str(each.message) for each in caught] == [True] * (chosen == "disabled")
