"""A virtual slice from `TPU_DIST_VIRTUAL` alone, and the pytest plugin. As a script, this is the program."""

import contextlib
import os
import re
import sys

import pytest
from ecosystem import offline
from pool import BIN

PAIR = "v5p:1x2x1"


def summed(rank):
    import torch
    import torch.distributed as dist
    import tpu_dist

    x = torch.tensor([rank + 1.0]).to(rank)
    dist.all_reduce(x)
    draw = torch.rand(2, device="tpu").tolist()
    torch.manual_seed(7)
    assert torch.rand(2, device="tpu").tolist() == draw
    os.write(1, f"sum={x.item()} on {x.device} in {tpu_dist.stats()['device_calls']} call\n".encode())
    dist.destroy_process_group()


def child(rank, size, method, is_hasty=False):
    import torch
    import torch.distributed as dist

    torch.manual_seed(7)
    torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    assert torch.accelerator.current_device_index() == 0
    if is_hasty:
        torch.ones(1).to(rank)
    if method == "env://":
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29511")
    dist.init_process_group(init_method=method, rank=rank, world_size=size)
    summed(rank)


def notebook():
    os.environ.update(TPU_DIST_VIRTUAL=PAIR, RANK="-1", LOCAL_RANK="-1")
    import torch
    import torch.multiprocessing as mp

    torch.manual_seed(3)
    size = torch.accelerator.device_count()
    with pytest.raises(ValueError, match="This host has 2"):
        torch.accelerator.set_device_index(size)
    for method in ("env://", "tcp://127.0.0.1:29512", f"file://{os.getcwd()}/store"):
        mp.start_processes(child, (size, method), size, start_method="fork")
    for mistake in ((3, "file:///proc/self/cwd/three"), (2, "file:///proc/self/cwd/hasty", True)):
        with pytest.raises(mp.ProcessRaisedException) as caught:
            mp.start_processes(child, mistake, mistake[0], start_method="fork")
        print("refused:", str(caught.value).strip().splitlines()[-1])
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    alone = torch.compile(lambda x: x * 2)(torch.tensor([4]).to("tpu"))
    torch.distributed.all_reduce(alone)
    print("alone:", alone.device, alone.item(), os.environ["RANK"])
    # As in a program whose variables count hosts.
    os.environ.update(RANK="0", WORLD_SIZE="1")
    mp.spawn(child, (size, "tcp://127.0.0.1:29513"), size)


def launched():
    import torch

    torch.manual_seed(7)
    # Under a launcher the device may come before the group.
    torch.ones(1).to("tpu")
    torch.distributed.init_process_group()
    summed(int(os.environ["LOCAL_RANK"]))


def test_a_plain_process_has_a_device_and_its_children_a_slice(tmp_path):
    output = offline.run(tmp_path, sys.executable, __file__, "notebook")
    assert output.count("sum=3.0 on tpu:0 in 1 call") == 8 and "alone: tpu:0 8 -1" in output, output
    three, hasty = re.findall("refused: (.*)", output)
    assert "needs one process for each of its 2 devices, but the job has 3" in three
    assert "used the tpu device before it knew its rank" in hasty


@pytest.mark.parametrize(
    ("command", "variables"),
    [
        (["torchrun", "--nproc-per-node", "tpu", "--master-port", "29514"], {"TPU_DIST_VIRTUAL": PAIR}),
        (["tpurun"], {"TPU_DIST_VIRTUAL": "v6e:1x1", "TPU_DIST_VIRTUAL_SLICES": "2"}),
    ],
    ids=["torchrun", "tpurun"],
)
def test_a_launcher_needs_only_the_variable(tmp_path, command, variables):
    output = offline.run(tmp_path, BIN / command[0], *command[1:], __file__, "launched", **variables)
    assert output.count("sum=3.0 on tpu:0 in 1 call") == 2 and "UserWarning" not in output, output


def test_the_ranks_of_a_tpu_host_get_tpuruns_variables(tmp_path, monkeypatch):
    from launcher.harness import Lab
    from tpu_dist._native import variables_without_tpurun as variables

    with contextlib.closing(Lab(tmp_path)) as lab:
        lab.fake_chips("0x0063", 4)
    monkeypatch.setenv("TPU_DIST_SYSROOT", str(tmp_path / "root"))
    monkeypatch.setenv("TORCH_TPU_BASE_PORT", " 9000\n")
    monkeypatch.setenv("MASTER_PORT", "1234")
    assert {name: value for name, value in variables(2, 4, True).items() if value is not None} == {
        "RANK": "2",
        "WORLD_SIZE": "4",
        "LOCAL_RANK": "2",
        "LOCAL_WORLD_SIZE": "4",
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": "1234",
        "TORCH_TPU_TOPOLOGY": "2,2,1",
        "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(f"localhost:{port}" for port in range(9000, 9004)),
    }
    assert variables(1, 2, True) == variables(2, 4, False) == {}
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "1")
    assert variables(2, 4, True) == {}


USERS_TESTS = """
import os, pytest, torch, torch.distributed as dist

@pytest.fixture(scope="module")
def here():
    return "RANK" not in os.environ

@pytest.fixture
def own(tpu_rank):
    return torch.tensor([tpu_rank + 1.0]).to("tpu")

def test_plain(here):
    assert here

@pytest.mark.parametrize("factor", [1, 5])
def test_sum(own, factor, tmp_path, here):
    (tmp_path / "only").mkdir()
    dist.all_reduce(own.mul_(factor))
    assert own.item() == 3 * factor and not here

@pytest.fixture(scope="module")
def seen():
    return [dist.get_world_size()]

@pytest.mark.parametrize("turn", [1, 2])
def test_shares(seen, turn, tpu_rank, tpu_tmp_path):
    seen.append(turn)
    (tpu_tmp_path / str(tpu_rank)).touch()
    dist.barrier()
    assert seen == [2, 1, 2][: turn + 1] and len(list(tpu_tmp_path.iterdir())) == 2

def test_skipped(tpu_rank):
    pytest.skip("not today")

def test_wrong_on_one(own, tpu_rank):
    assert own.item() == 1
    dist.all_reduce(own)

def test_dies(tpu_rank):
    if tpu_rank == 1:
        os._exit(3)
"""


def test_the_fixture_runs_a_users_test_on_every_rank(tmp_path):
    (tmp_path / "test_users.py").write_text(USERS_TESTS)
    command = f"{BIN}/pytest -rA --junitxml=all.xml test_users.py; test $? = 1"
    output = offline.run(tmp_path, "sh", "-c", command, TMPDIR=str(tmp_path), TPU_DIST_VIRTUAL=PAIR)
    assert re.search("2 failed, 5 passed, 1 skipped", output), output
    assert "assert 2.0 == 1" in output and "This is rank 1's report" in output
    assert re.search(r"the process of rank 1 ended.*rank 1 .* exited with code 3", output, re.DOTALL)
    assert (tmp_path / "all.xml").read_text().count("<testcase") == 8
    assert not list(tmp_path.glob("tpu-dist-pytest-*"))


KILLS_PYTEST = """
import os, signal, time, psutil

def test_hangs(tpu_rank):
    job = [psutil.Process(), *psutil.Process().parents()]
    first = next(each for each in job if each.cmdline()[-2:] == ["pytest", "test_users.py"])
    os.write(os.open("rank", os.O_WRONLY), b"running")
    first.send_signal(signal.SIGKILL)
    time.sleep(1000)
"""


def test_the_fixtures_job_ends_with_pytest(tmp_path):
    (tmp_path / "test_users.py").write_text(KILLS_PYTEST)
    os.mkfifo(tmp_path / "rank")
    # The pipe is open for as long as the rank lives.
    command = f"{sys.executable} -m pytest test_users.py & timeout 200 cat rank"
    output = offline.run(tmp_path, "sh", "-c", command, TMPDIR=str(tmp_path), TPU_DIST_VIRTUAL="v5e:1x1")
    assert "running" in output, output


if __name__ == "__main__":
    globals()[sys.argv[1]]()
