"""What someone on the network can learn from a job, or make it do. Run as a script, this is one rank."""

import ast
import contextlib
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import tpu_dist
from pool import BIN, ROOT
from two_hosts import ADDRESSES

SLICE, PORT = "v5p:1x2x1", 29500
CALLS = [(call, device) for call in ("all_gather", "send") for device in ("cpu", "tpu")]


def contents(call, device, rank):
    """Over 64 KiB, so that a message goes from device to device. Any packet's worth holds all of a period."""
    return random.Random(f"{call} {device} {rank}").randbytes(32) * 2100


def control_planes_secret():
    """It ends the file through which `tpu-dist status` finds a job."""
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "tpu-dist-credentials" in os.readlink(entry):
                return entry.read_bytes()[-32:].hex()


def rank_main(folder):
    dist.init_process_group("tpu_dist")
    rank = dist.get_rank()
    for call, device in CALLS:
        sides = [
            torch.frombuffer(bytearray(contents(call, device, each)), dtype=torch.int32) for each in (0, 1)
        ]
        own, taken = sides[rank].to(device), [torch.zeros_like(side).to(device) for side in sides]
        if call == "all_gather":
            dist.all_gather(taken, own)
        else:
            for work in [dist.isend(own, 1 - rank), dist.irecv(taken[1 - rank], 1 - rank)]:
                work.wait()
        assert torch.equal(taken[1 - rank].cpu(), sides[1 - rank])
    assert tpu_dist.stats()["staged_bytes"] == 0
    # The store of a job without tpurun is torch's own.
    listeners = [each.laddr for each in psutil.Process().net_connections() if not each.raddr]
    found = {
        "listeners": [address.ip for address in listeners if address.port != PORT],
        "secrets": [control_planes_secret(), *filter(None, [os.environ.get("TPU_DIST_JOB_SECRET")])],
    }
    Path(folder, f"rank-{rank}").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


def under_tpurun(host):
    flags = (
        f"--nnodes 2 --node-rank {host} --master-addr {ADDRESSES[0]} --master-port {PORT} --virtual {SLICE}"
    )
    return [str(BIN / "tpurun"), *flags.split()]


def as_under_torchrun(host):
    place = f"RANK={host} WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 TPU_DIST_VIRTUAL={SLICE}"
    return ["env", *place.split(), f"MASTER_ADDR={ADDRESSES[0]}", f"MASTER_PORT={PORT}", sys.executable]


@pytest.mark.parametrize(
    ("start", "hosts_with_it_off"),
    [(under_tpurun, []), (as_under_torchrun, [1]), (under_tpurun, [0, 1])],
    ids=["tpurun", "torchrun, and off on one host only", "off"],
)
def test_a_capture_holds_no_secret_and_no_tensor_unless_encryption_is_off(tmp_path, start, hosts_with_it_off):
    private = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*private, "true"], capture_output=True).returncode and not os.environ.get("CI"):
        pytest.skip("this user cannot make a network namespace")
    commands = [
        ["env", *["TPU_DIST_ENCRYPT=0"] * (host in hosts_with_it_off), *start(host), __file__, str(tmp_path)]
        for host in (0, 1)
    ]
    command = [*private, sys.executable, ROOT / "tests" / "two_hosts.py", tmp_path, json.dumps(commands)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert done.returncode == 0 and "the capture lacks 0 packets" in done.stdout, done.stdout[-6000:]

    capture = (tmp_path / "capture").read_bytes()
    sent = {(*call, rank): contents(*call, rank) for call in CALLS for rank in (0, 1)}
    assert len(capture) > sum(map(len, sent.values())), done.stdout
    seen = [name for name, data in sent.items() if data[:32] in capture]
    assert seen == (list(sent) if hosts_with_it_off == [0, 1] else [])
    for rank, address in enumerate(ADDRESSES):
        found = json.loads((tmp_path / f"rank-{rank}").read_text())
        assert len(found["secrets"]) == 1 + (start is under_tpurun)
        for secret in found["secrets"]:
            assert secret.encode() not in capture and bytes.fromhex(secret) not in capture
        # The fabric's, the control plane's two, and the virtual slice's two.
        assert len(found["listeners"]) >= 5 and set(found["listeners"]) == {address}


def mesh_without_pickle():
    refuse = mock.Mock(side_effect=AssertionError("another rank's bytes were unpickled"))
    with mock.patch.object(dist.distributed_c10d, "_tensor_to_object", refuse):
        with pytest.raises(AssertionError, match="unpickled"):
            dist.all_gather_object([None] * 4, dist.get_rank())
        return sorted(tpu_dist.topology_aware_mesh((4,)).tolist())


def test_a_mesh_is_made_without_unpickling(ranks):
    assert ranks.run(mesh_without_pickle) == [[0, 1, 2, 3]] * 4


def test_the_package_names_nothing_that_unpickles():
    unpickles = re.compile(
        r"(\w*pickle|dill|marshal|multiprocessing)(\..*)?|\w+_object_list|\w*gather_object"
    )
    found = [
        (path.parent.name, name)
        for path in (ROOT / "python" / "tpu_dist").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        for field in ("id", "attr", "name", "module")
        if isinstance(name := getattr(node, field, None), str) and unpickles.fullmatch(name)
    ]
    # The pytest plugin talks to the ranks that it has started, through a socket in a private folder.
    assert set(found) == {("_pytest", "multiprocessing.connection")}


if __name__ == "__main__":
    rank_main(sys.argv[1])
