"""`tpu-dist mesh`, and meshes in a running job. The planner itself is tested in topology/tests."""

import json
import subprocess
import sys
import warnings
from unittest import mock
from xml.etree import ElementTree

import pytest
from pool import ROOT, fresh_world

SVG = "{http://www.w3.org/2000/svg}"


def mesh_command(*args, python=()):
    command = [sys.executable, *python, "-m", "tpu_dist", "mesh", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def ring_hops(coords):
    pairs = zip(coords, coords[1:] + coords[:1], strict=True)
    return [sum(abs(p - q) for p, q in zip(a, b, strict=True)) for a, b in pairs]


def test_the_table_sets_the_plan_beside_rank_order_and_needs_no_torch():
    done = mesh_command("--topology", "V5LitePod-16", "--shape", "2,8", python=["-X", "importtime"])
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["1", "8", "ICI", "1", "1", "2.363", "ms", "ICI", "4", "1", "2.405", "ms"] in rows
    assert "mesh (2, 8) on v5e:4x4" in done.stdout and "a model, not a measurement" in done.stdout
    imported = [line.split("|")[-1].strip() for line in done.stderr.splitlines()]
    assert "tpu_dist" in imported and "torch" not in imported


def test_the_json_lists_devices_row_major():
    plan = json.loads(mesh_command("--topology=v5e:2x2", "--slices=2", "--shape=2,4", "--json").stdout)
    devices = plan["devices"]
    assert sorted(device["rank"] for device in devices) == list(range(8))
    assert [(device["slice"], device["core"]) for device in devices] == [(0, 0)] * 4 + [(1, 0)] * 4
    assert ring_hops([device["coords"] for device in devices[4:]]) == [1] * 4
    assert [axis["link"] for axis in plan["axes"]] == ["DCN", "ICI"]


def test_a_busy_axis_on_dcn_is_warned_of_unless_it_was_asked_for():
    args = ["--topology=v5e:2x2", "--slices=4", "--shape=2,8", "--json"]
    done = mesh_command(*args)
    assert "axis 1 (size 8) is busy but must cross DCN" in done.stderr and json.loads(done.stdout)["warnings"]
    done = mesh_command(*args, "--dcn-shape=1,4")
    assert not done.stderr and [axis["slices"] for axis in json.loads(done.stdout)["axes"]] == [1, 4]


def test_the_picture_has_every_send_and_keeps_names_as_text(tmp_path):
    name = "<script>&'\"\x1b"
    mesh_command("--topology=tpu7x:2x2x2", "--shape=4,4", f"--names=dp,{name}", "--svg", tmp_path / "a.svg")
    picture = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert len([path for path in picture.iter(f"{SVG}path") if path.get("marker-end")]) == 2 * 16
    assert [title.text for title in picture.iter(f"{SVG}tspan")] == ["axis dp", f"axis {name[:-1]}"]


def test_the_manual_shows_what_the_command_gives(tmp_path):
    done = mesh_command("--topology=v5e:4x4", "--shape=2,8", "--names=dp,tp", "--svg", tmp_path / "a.svg")
    assert done.stdout and done.stdout in (ROOT / "docs/mesh.md").read_text()
    assert (tmp_path / "a.svg").read_text() == (ROOT / "docs/mesh.svg").read_text()


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["--shape=3,8"], "holds 24 devices, but v5e:4x4 has 16; shapes that fit: (2, 8), (4, 4)"),
        (["--shape=-4,-4"], "whole numbers from 1"),
        (["--shape=" + "9" * 30], "whole numbers from 1"),
        (["--shape=two"], "numbers separated by commas"),
        (["--topology=v5p:99999x99999x99999"], "a whole pod has 8960 chips"),
        (["--slices=99999999"], "from 1 to 4096 slices"),
        (["--slices=-1"], "not a possible number of slices"),
        (["--traffic=nan"], "finite"),
        (["--names=a,b"], "2 names"),
        (["--svg=/"], "cannot write /"),
    ],
)
def test_bad_arguments_get_one_line(args, reason):
    done = mesh_command("--topology=v5e:4x4", "--shape=16", *args)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert reason in done.stderr


def ring_of_the_world(device):
    import torch
    import torch.distributed as dist
    import tpu_dist

    mesh = tpu_dist.init_device_mesh(device, (4,), mesh_dim_names=("ring",))
    gathered = torch.empty(4, device=device)
    own = torch.tensor([float(dist.get_rank())], device=device)
    dist.all_gather_into_tensor(gathered, own, group=mesh.get_group("ring"))
    return tpu_dist._core.own_device()["coords"], mesh.mesh.tolist(), gathered.tolist()


def test_four_devices_make_a_ring_and_the_group_keeps_its_order(ranks, device):
    coords, orders, gathered = zip(*ranks.run(ring_of_the_world, device), strict=True)
    assert ring_hops([coords[rank] for rank in orders[0]]) == [1] * 4
    assert orders == gathered == (orders[0],) * 4


def layout_with_swapped_devices(owners):
    import torch.distributed as dist
    import tpu_dist.mesh

    devices = [None] * 4
    dist.all_gather_object(devices, tpu_dist._core.own_device())
    with mock.patch.object(tpu_dist._core, "own_device", lambda: devices[owners[dist.get_rank()]]):
        layout = tpu_dist.topology_aware_mesh("tpu", (2, 2))
    return str(layout.dtype), [[devices[owners[rank]]["id"] for rank in row] for row in layout.tolist()]


@pytest.mark.parametrize("owners", [(0, 1, 2, 3), (3, 0, 2, 1)])
def test_the_devices_lie_alike_whichever_ranks_drive_them(two_slices, owners):
    expected = ("torch.int64", [[100000, 100001], [200000, 200001]])
    assert two_slices.run(layout_with_swapped_devices, owners) == [expected] * 4


def dcn_choices():
    import tpu_dist

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = tpu_dist.topology_aware_mesh("tpu", (2, 2), dcn_mesh_shape=(1, 2))
        tpu_dist.topology_aware_mesh("tpu", (1, 4))
    with pytest.raises(ValueError, match="shapes that fit"):
        tpu_dist.init_device_mesh("tpu", (3, 2))
    with pytest.raises(ValueError, match="a distinct name"):
        tpu_dist.init_device_mesh("tpu", (2, 2), mesh_dim_names=("a", "a"))
    return chosen.tolist(), [str(warning.message)[:22] for warning in caught if "DCN" in str(warning.message)]


def test_a_job_can_choose_its_dcn_axis_and_is_warned_of_a_busy_one(two_slices):
    # In each slice, the second rank has the first device.
    assert two_slices.run(dcn_choices) == [([[1, 3], [0, 2]], ["mesh axis 1 (size 4) i"])] * 4


def the_cores_spelling(backend):
    import torch
    import tpu_dist

    with fresh_world(backend=backend):
        options = {"allow_split_physical_axes": True, "contiguous_submeshes": True}
        theirs = torch.tpu.distributed.topology_aware_mesh((4,), **options)
        ours = tpu_dist.topology_aware_mesh((4,), **options)
        return theirs.tolist(), ours.tolist(), tpu_dist._core.own_device()["id"]


@pytest.mark.parametrize("backend", ["tpu_dist", "tpu"])
def test_the_cores_own_spelling_works(ranks, backend):
    results = ranks.run(the_cores_spelling, backend)
    ids = [device for _, _, device in results]
    assert ids != sorted(ids)
    for theirs, ours, _ in results:
        assert [ids[rank] for rank in ours] == [0, 1, 3, 2]
        assert theirs == ours if backend == "tpu_dist" else sorted(theirs) == [0, 1, 2, 3]


def across_slices_in_the_cores_spelling():
    import torch
    import tpu_dist

    with warnings.catch_warnings(record=True, action="always") as caught:
        theirs = torch.tpu.distributed.topology_aware_mesh((1, 4))
    told = [str(warning.message)[:20] for warning in caught if "DCN" in str(warning.message)]
    with warnings.catch_warnings(action="ignore"):
        return torch.equal(theirs, tpu_dist.topology_aware_mesh((1, 4))), told


def test_the_cores_own_spelling_gets_the_planners_layout_and_warning(two_slices):
    assert two_slices.run(across_slices_in_the_cores_spelling) == [(True, ["mesh axis 1 (size 4)"])] * 4
