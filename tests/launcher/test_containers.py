"""A tpu7x pod with two containers, each with a tpurun and two of the host's four chips."""

import itertools

import pytest

from .harness import PUPPET, TOKEN, column, free_port, require
from .test_discovery import TPU7X, addresses, has, plan


def pod(hosts, listed=True):
    """As KubeRay's webhook and LeaderWorkerSet describe a slice, less each container's own number."""
    each_container = addresses(hosts, 2, base=8471) if listed else None
    return {
        "TPU_TOPOLOGY": f"2x2x{len(hosts)}",
        "TPU_WORKER_HOSTNAMES": ",".join(hosts),
        "TPU_PROCESS_ADDRESSES": each_container,
    }


@pytest.mark.parametrize(
    ("seen", "listed", "own", "devices"),
    [
        (4, True, {}, None),
        (4, False, {}, None),
        (4, True, {"TPU_WORKER_HOSTNAMES": None}, None),
        (4, False, {"TPU_WORKER_HOSTNAMES": "a,a,b,b"}, None),
        (4, True, {"TPU_WORKER_ID": None, "JOB_COMPLETION_INDEX": 1, "TPU_PROCESS_PORT": 8472}, None),
        (4, True, {"TPU_WORKER_ID": 1, "JOB_COMPLETION_INDEX": 1, "TPU_PROCESS_PORT": 8472}, None),
        (4, True, {"JOB_COMPLETION_INDEX": 1, "TPU_PROCESS_PORT": 8472}, None),
        (4, True, {"TPU_VISIBLE_CHIPS": "2,3"}, "0 1 2 3"),
        # A privileged container, as xpk's are.
        (8, True, {}, "4 5 6 7"),
        (8, True, {"TPU_VISIBLE_CHIPS": "0,1,2,3"}, "4 5 6 7"),
        (8, True, {"TPU_VISIBLE_CHIPS": "0,1"}, "0 1 2 3"),
        (8, False, {"TPU_VISIBLE_CHIPS": "2,3"}, "4 5 6 7"),
    ],
)
def test_the_last_container_of_two_hosts_knows_its_place(lab, seen, listed, own, devices):
    lab.fake_chips(TPU7X, seen)
    has(
        plan(lab, **pod("ab", listed) | {"TPU_WORKER_ID": 3} | own),
        RANK="12 13 14 15",
        WORLD_SIZE="16",
        LOCAL_RANK="0 1 2 3",
        MASTER_ADDR="a",
        TORCH_TPU_TOPOLOGY="2,2,2,2",
        TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses("ab", 8),
        TPU_VISIBLE_DEVICES=devices,
    )


def test_containers_that_cannot_be_told_apart_are_refused(lab):
    lab.fake_chips(TPU7X, 4)
    lab.tpurun("", env=pod("ab") | {"JOB_COMPLETION_INDEX": 1}).refused("needs its own TPU_WORKER_ID")
    lab.tpurun("", env=pod("a") | {"JOB_COMPLETION_INDEX": 0}).refused("needs its own TPU_WORKER_ID")
    lab.tpurun("", env=pod("ab") | {"TPU_WORKER_ID": 2, "TPU_PROCESS_PORT": 8472}).refused("TPU_PROCESS_PORT")
    lab.tpurun("--master-addr localhost", env=pod("a") | {"TPU_WORKER_ID": 0}).refused("one of 2 containers")
    lab.tpurun("--nnodes 2", env=pod("ab") | {"TPU_WORKER_ID": 1}).refused("Each container counts as a host")
    lab.fake_chips(TPU7X, 4)
    lab.tpurun("", env=pod("ab", False) | {"TPU_WORKER_ID": 3}).refused(
        "TPU_PROCESS_ADDRESSES must list each"
    )


@pytest.mark.parametrize("own", [{}, {"TPU_VISIBLE_CHIPS": "2,3"}])
def test_a_second_container_of_which_no_list_tells_does_not_train_alone(lab, own):
    lab.fake_chips(TPU7X, 8)
    lab.tpurun("", env=pod("a", False) | {"TPU_WORKER_ID": 1} | own).refused("must list each", "--standalone")


def test_flags_cannot_put_two_launchers_on_the_same_devices(lab):
    lab.fake_chips(TPU7X, 8)
    flags, env = "--nnodes 2 --node-rank 1 --nproc-per-node 4", {"TPU_TOPOLOGY": "2x2x1"}
    lab.tpurun(flags, env=env).refused("has 8 devices, not 4", "TPU_VISIBLE_CHIPS")
    has(plan(lab, flags, **env, TPU_VISIBLE_CHIPS="2,3"), RANK="4 5 6 7", TPU_VISIBLE_DEVICES="4 5 6 7")


@pytest.mark.parametrize(("seen", "devices"), [(4, None), (8, "4 5 6 7")])
@pytest.mark.parametrize("flags", ["--standalone", "--nnodes 1 --nproc-per-node 4"])
def test_a_container_that_runs_alone_keeps_to_its_own_devices_and_ports(lab, flags, seen, devices):
    lab.fake_chips(TPU7X, seen)
    has(
        plan(lab, flags, **pod("a"), TPU_WORKER_ID=1),
        WORLD_SIZE="4",
        TPU_VISIBLE_DEVICES=devices,
        TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses(["127.0.0.1"], 4, base=8074),
    )


def test_flags_may_count_whole_hosts_and_a_job_on_cpus_counts_containers(lab):
    lab.fake_chips(TPU7X, 8)
    whole = "--nnodes 2 --node-rank 1 --master-addr a --nproc-per-node 8"
    has(plan(lab, whole, **pod("ab"), TPU_WORKER_ID=2), WORLD_SIZE="16", RANK="8 9 10 11 12 13 14 15")
    has(plan(lab, "--no-tpu", **pod("ab"), TPU_WORKER_ID=3), WORLD_SIZE="4", RANK="3", MASTER_ADDR="a")


def test_one_container_on_a_host_is_not_taken_for_two(lab):
    lab.fake_chips(TPU7X, 8)
    alone = pod(["localhost"], False) | {"TPU_WORKER_ID": 0}
    has(plan(lab, **alone), WORLD_SIZE="8", GROUP_WORLD_SIZE="1")
    has(plan(lab, **alone, TPU_VISIBLE_CHIPS="0,1"), WORLD_SIZE="4")
    # torch-tpu's own list, with a process for each device.
    has(plan(lab, **alone | {"TPU_PROCESS_ADDRESSES": addresses(["localhost"], 8)}), GROUP_WORLD_SIZE="1")
    has(plan(lab, "--standalone", **pod(["localhost"]), TPU_WORKER_ID=1), GROUP_WORLD_SIZE="1")


def test_no_two_ranks_of_a_host_share_a_port_in_a_job_of_several_slices(lab):
    lab.fake_chips(TPU7X, 4)
    shared = {
        "MEGASCALE_NUM_SLICES": 2,
        "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1:8081",
        "MASTER_PORT": free_port(),
    }
    jobs = {}
    for index, worker in itertools.product((1, 0), repeat=2):
        own = pod([f"127.0.0.{index + 1}"]) | {"MEGASCALE_SLICE_ID": index, "TPU_WORKER_ID": worker}
        jobs[index, worker] = lab.tpurun("", PUPPET, "${local_rank}", env=shared | own)
    for (index, worker), job in jobs.items():
        seen = job.finish().workers(4)
        assert column(seen, "RANK") == [str(8 * index + 4 * worker + n) for n in range(4)]
        # MegaScale's ports follow from it.
        assert column(seen, "LOCAL_RANK") == [str(4 * worker + n) for n in range(4)]
        assert all(each["argv"][1] == each["LOCAL_RANK"] for each in seen)
        assert column(seen, "TPU_VISIBLE_DEVICES") == list("0123")
        has(
            seen[0],
            LOCAL_WORLD_SIZE="8",
            GROUP_RANK=str(index),
            GROUP_WORLD_SIZE="2",
            MEGASCALE_COORDINATOR_ADDRESS="127.0.0.1:8080",
            TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses([f"127.0.0.{index + 1}"], 8),
        )


SUMS = """
    import json, os, torch, torch.distributed as dist
    dist.init_process_group("tpu_dist")
    total = torch.full([100_000], dist.get_rank() + 1.0)
    dist.all_reduce(total)
    print("started", json.dumps({**os.environ, "total": total.unique().tolist()}))
    dist.destroy_process_group()
"""
OWN_SHARED_MEMORY = 'mount -t tmpfs none /dev/shm && exec "$@"'


def test_two_containers_with_their_own_processes_and_shared_memory_form_one_job(lab):
    lab.fake_chips(TPU7X, 4)
    unshare = [require("unshare"), "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    container = [*unshare, "sh", "-c", OWN_SHARED_MEMORY, "container"]
    env = pod(["localhost"]) | {
        "MASTER_PORT": free_port(),
        "TPU_DIST_TOKEN": TOKEN,
        "TORCH_DEVICE_BACKEND_AUTOLOAD": None,
    }
    script = lab.script(SUMS)
    jobs = [
        lab.tpurun("", script, inside=container, env=env | {"TPU_WORKER_ID": worker}) for worker in (1, 0)
    ]
    seen = [worker for job in jobs for worker in job.finish(timeout=300).workers(4)]
    assert column(seen, "RANK") == list("01234567") and column(seen, "LOCAL_RANK") == list("01230123")
    assert column(seen, "total") == [[36.0]] * 8
    assert set(column(seen, "TORCH_TPU_SLICEBUILDER_ADDRESSES")) == {addresses(["localhost"], 8)}
