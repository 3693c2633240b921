"""Scenarios that share one Ray cluster: a head, two faked slices of two hosts, and a lone host.

test_ray.py runs this offline. It writes each scenario's failure, or null, to results.json.
"""

import ast
import contextlib
import functools
import importlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util.tpu import slice_placement_group
from tpu_dist._environment import PLUGIN
from tpu_dist.ray import SliceGroup, join, virtual_runtime_env

EXAMPLES = Path(__file__).parents[2] / "examples"
SCENARIOS = []
SLICE = "v5e:2x2"


def scenario(function):
    SCENARIOS.append(function)
    return function


def add(cluster, name, worker, kind, shape, **options):
    """Ray labels a node from these variables. With all four set, it asks no metadata server."""
    os.environ.update(TPU_NAME=name, TPU_WORKER_ID=str(worker), TPU_ACCELERATOR_TYPE=kind, TPU_TOPOLOGY=shape)
    return cluster.add_node(object_store_memory=80 << 20, include_dashboard=False, **options)


def start_cluster():
    cluster = Cluster()
    add(cluster, "head", 0, "v4-8", "2x2x1", num_cpus=2)
    for name, worker in [("b", 1), ("a", 1), ("b", 0), ("a", 0)]:
        add(cluster, name, worker, "v5litepod-4", "2x2", num_cpus=0, resources={"TPU": 2})
    add(cluster, "lone", 0, "v6e-4", "2x2", num_cpus=0, resources={"TPU": 4})
    os.environ["RAY_ADDRESS"] = cluster.address
    ray.init(cluster.address)
    return cluster


@ray.remote(num_cpus=0)
class Actor:
    def call(self, function):
        return function()


def on_host(name, worker, **options):
    labels = {"ray.io/tpu-slice-name": name, "ray.io/tpu-worker-id": str(worker)}
    return Actor.options(resources={"TPU": 1}, label_selector=labels, **options).remote()


def call(actors, function):
    return ray.get([actor.call.remote(function) for actor in actors], timeout=200)


def whereabouts():
    context = ray.get_runtime_context()
    labels = context.get_node_labels()
    host = labels["ray.io/tpu-slice-name"] + labels["ray.io/tpu-worker-id"]
    return dict(os.environ, host=host, given=context.get_accelerator_ids()["TPU"][0])


def check_two_slices(ranks):
    def column(name):
        return " ".join(rank[name] for rank in ranks)

    assert column("host") == "a0 a0 a1 a1 b0 b0 b1 b1"
    assert column("RANK") == "0 1 2 3 4 5 6 7"
    assert column("LOCAL_RANK") == column("TPU_VISIBLE_DEVICES") == column("given") == "0 1 0 1 0 1 0 1"
    assert column("GROUP_RANK") == "0 0 1 1 2 2 3 3"
    assert column("MEGASCALE_SLICE_ID") == "0 0 0 0 1 1 1 1"
    shared = {
        "WORLD_SIZE": "8",
        "LOCAL_WORLD_SIZE": "2",
        "TORCH_TPU_TOPOLOGY": "2,2,1",
        "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(f"127.0.0.1:{port}" for port in range(8070, 8074)),
        "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1:8080",
        "MEGASCALE_NUM_SLICES": "2",
        "MASTER_PORT": ranks[0]["MASTER_PORT"],
    }
    for rank in ranks:
        assert {name: rank[name] for name in shared} == shared


def wait_until_all_tpus_are_free():
    deadline = time.monotonic() + 100
    while ray.available_resources().get("TPU") != 12:
        assert time.monotonic() < deadline, ray.available_resources()
        time.sleep(0.1)


def example(name, *args):
    command = [sys.executable, EXAMPLES / name, *args]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=400).stdout


@scenario
def interleaved_actors_are_ranked_by_slice_then_host():
    actors = [on_host(name, worker) for _ in range(2) for worker in (1, 0) for name in "ba"]
    with pytest.raises(ValueError, match="one actor for each of its 4 devices, not 3"):
        join(actors[:3], SLICE)
    with pytest.raises(ValueError, match="a is mixed with b"):
        join(actors[:4], SLICE)
    with pytest.raises(ValueError, match="listed twice"):
        join(actors[:2] * 2, SLICE)
    check_two_slices(call(join(actors, SLICE, init_process_group=False), whereabouts))
    with pytest.raises(RuntimeError, match="already joined"):
        join(actors, SLICE)


@scenario
def a_slice_placement_group_spans_two_slices():
    reservation = slice_placement_group("2x2", "v5litepod", {"CPU": 0}, num_slices=2, chips_per_vm=2)
    try:
        with pytest.raises(ValueError, match="holds 8 TPU devices, but 2 x v5e:2x4 has 16"):
            SliceGroup("v5e:2x4", reservation=reservation)
        with SliceGroup(SLICE, reservation=reservation, init_process_group=False) as group:
            check_two_slices(group.run(whereabouts))
    finally:
        reservation.shutdown()


@scenario
def a_2x4_may_be_two_hosts_of_four():
    nodes = [add(cluster, "c", worker, "v6e-8", "2x4", num_cpus=0, resources={"TPU": 4}) for worker in (1, 0)]
    try:
        with SliceGroup("v6e:2x4", init_process_group=False, timeout=100) as group:
            ranks = group.run(whereabouts)
    finally:
        for node in nodes:
            cluster.remove_node(node)
    assert [rank["host"] + rank["LOCAL_RANK"] for rank in ranks] == [f"c{h}{n}" for h in "01" for n in "0123"]


@scenario
def a_users_base_port_and_address_are_kept():
    own = {"env_vars": {"TORCH_TPU_BASE_PORT": " 9000", "TPU_DIST_ADDR": "127.0.0.9"}}
    actors = [
        on_host("a", 0, runtime_env=own),
        on_host("a", 0, runtime_env=own),
        on_host("a", 1),
        on_host("a", 1),
    ]
    ranks = call(join(actors, SLICE, init_process_group=False), whereabouts)
    assert [rank["TPU_DIST_ADDR"] for rank in ranks] == ["127.0.0.9"] * 2 + ["127.0.0.1"] * 2
    ports = ",".join(f"127.0.0.1:{port}" for port in range(9000, 9004))
    assert {rank["TORCH_TPU_SLICEBUILDER_ADDRESSES"] for rank in ranks} == {ports}


@scenario
def a_rank_uses_the_device_that_ray_gave_it():
    others = [on_host("lone", 0) for _ in range(3)]
    assert sorted(other["given"] for other in call(others, whereabouts)) == ["0", "1", "2"]
    with SliceGroup("v6e:1x1", init_process_group=False) as group:
        [rank] = group.run(whereabouts)
    assert (rank["host"], rank["LOCAL_RANK"], rank["TPU_VISIBLE_DEVICES"]) == ("lone0", "0", "3")
    assert "MEGASCALE_NUM_SLICES" not in rank


@scenario
def too_few_resources_is_an_error():
    for topology, slices in [("v6e:2x2", 2), ("v6e:4x4", 1)]:
        with pytest.raises(TimeoutError, match=rf"could not reserve {slices} x {topology} .* free"):
            SliceGroup(topology, slices, timeout=1)
    with pytest.raises(TimeoutError, match=r"actors \[0\] of 1 did not start"):
        join([on_host("absent", 0)], "v5e:1x1", timeout=1)
    with pytest.raises(ValueError, match="holds no TPU"):
        join([Actor.remote()], "v5e:1x1")


@scenario
def tpu7x_needs_a_resource_for_each_device():
    with pytest.raises(TimeoutError, match="RAY_TPU_RESOURCE_PER_CHIP=2"):
        SliceGroup("tpu7x:2x2x1", timeout=1)
    actors = [on_host("lone", 0) for _ in range(4)]
    given = [rank["given"] for rank in call(actors, whereabouts)]
    holders = [actors[given.index(device)] for device in "0123"]
    with pytest.raises(ValueError, match=r"device 1 .* rest of chip 0.*RAY_TPU_RESOURCE_PER_CHIP=2"):
        join(holders[1:3], "tpu7x:1x1x1", init_process_group=False)
    ranks = call(join(holders[2:], "tpu7x:1x1x1", init_process_group=False), whereabouts)
    assert [rank["TPU_VISIBLE_DEVICES"] for rank in ranks] == ["2", "3"]


def keep_chips_busy():
    """From now on each device file is busy for its first ten probes, as just after its holder was killed."""
    from ray._private.accelerators import tpu

    tpu.probed = []
    tpu._discover_tpu_vfio_devices = lambda: [[f"vfio/{chip}"] for chip in range(4)]
    tpu._vfio_group_busy = lambda path: tpu.probed.append(path) or len(tpu.probed) <= 10


@scenario
def a_rank_waits_until_its_chip_is_free():
    actors = [on_host("lone", 0) for _ in range(2)]
    given = [rank["given"] for rank in call(actors, whereabouts)]
    actor = actors[given.index(max(given))]
    call([actor], keep_chips_busy)
    join([actor], "v6e:1x1", init_process_group=False)
    assert call([actor], lambda: ray._private.accelerators.tpu.probed) == [[f"vfio/{max(given)}"] * 11]


def import_the_core_on_a_tpu_host():
    """The core finds a chip on the PCI bus. It opens none until a tensor or a group needs it."""
    from unittest import mock

    assert "torch" not in sys.modules
    with tempfile.TemporaryDirectory() as bus:
        function = Path(bus, "0000:00:04.0")
        function.mkdir()
        (function / "vendor").write_text("0x1ae0")
        (function / "device").write_text("0x006f")
        (function / "iommu_group").symlink_to("groups/0")
        Path(bus, "0").touch()
        iterdir, stat = Path.iterdir, Path.stat
        moved = {"/sys/bus/pci/devices": Path(bus), "/dev/vfio/0": Path(bus, "0")}
        with (
            mock.patch.object(Path, "iterdir", lambda path: iterdir(moved.get(str(path), path))),
            mock.patch.object(Path, "stat", lambda path, **how: stat(moved.get(str(path), path), **how)),
        ):
            import torch_tpu  # noqa: F401


def drop_our_import_hook():
    """The core then needs a plugin from elsewhere, as a TPU host has."""
    os.environ["TPU_LIBRARY_PATH"] = PLUGIN
    sys.meta_path[:] = [finder for finder in sys.meta_path if not finder.__module__.startswith("tpu_dist")]


def owner_of_our_name():
    import torch.distributed as dist

    return dist.Backend._plugins["TPU_DIST"].creator_fn.__module__


@scenario
def an_actor_that_imports_the_core_first_gets_our_group():
    plain, unhooked = Actor.remote(), on_host("lone", 0)
    call([unhooked], drop_our_import_hook)
    call([plain, unhooked], import_the_core_on_a_tpu_host)
    owners = call([plain, unhooked], owner_of_our_name)
    join([unhooked], "v6e:1x1", init_process_group=False)
    owners += call([unhooked], owner_of_our_name)
    assert [owner.partition(".")[0] for owner in owners] == ["tpu_dist", "torch_tpu", "tpu_dist"]


def hide_libtpu():
    sys.modules["libtpu"] = None


def import_first(name):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(name)
    return output.getvalue(), sys.modules["torch"].accelerator.is_available()


@scenario
def a_worker_imports_torch_with_no_libtpu():
    for name in ("torch", "torch_tpu"):
        actors = [Actor.remote()]
        call(actors, hide_libtpu)
        assert call(actors, functools.partial(import_first, name)) == [("", False)]


@scenario
def a_tpu_host_with_no_libtpu_is_told_what_to_install():
    actors = [on_host("lone", 0)]
    call(actors, hide_libtpu)
    call(actors, import_the_core_on_a_tpu_host)
    with pytest.raises(RuntimeError, match=r"has no libtpu.*tpu-dist\[tpu\]"):
        join(actors, "v6e:1x1")


def every_ray_collective():
    import numpy
    import torch
    import tpu_dist
    from ray.util import collective

    rank, seen = int(os.environ["RANK"]), {}
    with pytest.raises(ValueError, match=f"rank {rank} of 2, not {1 - rank} of 2"):
        collective.init_collective_group(2, 1 - rank, "tpu_dist")
    collective.init_collective_group(2, rank, "tpu_dist")

    def fresh(name):
        seen[name] = torch.tensor([rank + 2.0]).to("tpu")
        return seen[name]

    collective.allreduce(fresh("product"), op=collective.types.ReduceOp.PRODUCT)
    collective.reduce(fresh("reduce"), dst_rank=1)
    collective.broadcast(fresh("broadcast"), src_rank=1)
    collective.allgather([fresh("first"), fresh("second")], fresh("own"))
    collective.reducescatter(fresh("scatter"), [seen["own"], seen["own"] * 10])
    (collective.recv if rank else collective.send)(fresh("message"), 1 - rank)
    seen["numpy"] = numpy.array([rank + 2.0])
    collective.allreduce(seen["numpy"])
    collective.barrier()
    assert tpu_dist.stats()["device_calls"] >= 5
    return {name: value.item() for name, value in seen.items()}


@scenario
def own_actors_on_two_slices_run_ray_collectives():
    actors = [on_host(name, 0, runtime_env=virtual_runtime_env()) for name in "ba"]
    call(actors[:1], lambda: __import__("torch").__name__)
    ranks = join(actors, "v5e:1x1", virtual=True)
    assert ranks == actors[::-1]
    both = {"product": 6, "broadcast": 3, "first": 2, "second": 3, "message": 2, "numpy": 5}
    assert call(ranks, every_ray_collective) == [
        both | {"own": 2, "reduce": 2, "scatter": 5},
        both | {"own": 3, "reduce": 5, "scatter": 50},
    ]


def add_ranks(dying=None):
    import torch

    total = torch.tensor([torch.distributed.get_rank() + 1.0]).to("tpu")
    if torch.distributed.get_rank() == dying:
        os._exit(1)
    torch.distributed.all_reduce(total)
    return total.item()


@scenario
def a_dead_actor_is_reported_and_the_group_forms_again():
    import tpu_dist

    with SliceGroup("v5p:1x2x1", virtual=True) as group:
        assert group.run(add_ranks) == [3, 3]
        survivor = group.submit(add_ranks, dying=1)[0]
        with pytest.raises(tpu_dist.PeerLostError, match="rank 1 was killed"):
            ray.get(survivor, timeout=100)
        with pytest.raises(ray.exceptions.RayActorError):
            group.run(os.getpid)
        group.restart()
        assert group.run(add_ranks) == [3, 3]
    with pytest.raises(RuntimeError, match="shut down"):
        group.run(add_ranks)


@scenario
def the_actors_example_runs():
    assert "sums: [3.0, 3.0]" in example("ray_actors.py", "--virtual", "--topology", "v5e:1x1")


@scenario
def ray_train_recovers_from_a_lost_worker():
    import torch

    output = example("ray_train.py", "--steps", "5", "--crash-at", "3")
    result = ast.literal_eval(output.rpartition("result: ")[2].splitlines()[0])
    torch.manual_seed(0)
    line = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(line.parameters(), lr=0.1)
    for step in range(5):
        xs = [
            torch.randn(32, 4, generator=torch.Generator().manual_seed(1000 * step + rank)) for rank in (0, 1)
        ]
        losses = [torch.nn.functional.mse_loss(line(x), x.sum(1, keepdim=True)) for x in xs]
        optimizer.zero_grad()
        (sum(losses) / 2).backward()
        optimizer.step()
    loss = pytest.approx(losses[0].item(), rel=1e-5)
    assert result == {"device": "tpu", "first_step": 3, "loss": loss}, result


def attempt(function):
    started = time.monotonic()
    try:
        function()
        wait_until_all_tpus_are_free()
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        return traceback.format_exc()
    finally:
        print(f"{function.__name__}: {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    # Ray's socket paths must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["RAY_TMPDIR"]:
        cluster = start_cluster()
        try:
            chosen = [each for each in SCENARIOS if each.__name__ in sys.argv[1:]]
            Path("results.json").write_text(json.dumps({each.__name__: attempt(each) for each in chosen}))
        finally:
            ray.shutdown()
            cluster.shutdown()
