"""TorchTitan's Trainer on two virtual slices, against the same runs on CPU over gloo."""

import json
import re

import pytest

from . import offline

pytestmark = pytest.mark.timeout(1800)


def job(folder, device, *flags):
    """The last rank's results, since only a pipeline's last stage knows the loss."""
    output = offline.run(folder, offline.TPURUN, *flags, offline.HERE / "titan_job.py", device, timeout=800)
    return json.loads((folder / "rank-3.json").read_text()) | {"output": output}


@pytest.fixture(scope="module")
def tpu(tmp_path_factory):
    return job(tmp_path_factory.mktemp("tpu"), "tpu", "--virtual", "v5p:1x2x1", "--slices", "2")


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    return job(tmp_path_factory.mktemp("cpu"), "cpu", "--nproc-per-node", "4")


@pytest.mark.parametrize("layout", ["hsdp", "tp", "pp"])
def test_losses_and_gradient_norms_are_those_of_gloo(tpu, gloo, layout):
    ours, theirs = tpu[layout], gloo[layout]
    assert (ours["device"], ours["backend"], theirs["backend"]) == ("tpu", "tpu_dist", "gloo")
    assert ours["device_calls"] > 0
    assert ours["steps"]["3"][0] < ours["steps"]["1"][0]
    for step in "123":
        assert ours["steps"][step] == pytest.approx(theirs["steps"][step], rel=1e-4)


@pytest.mark.parametrize(("layout", "inner"), [("hsdp", "dp_shard"), ("tp", "tp"), ("pp", "pp")])
def test_only_replicas_cross_slices(tpu, layout, inner):
    groups = tpu[layout]["groups"]
    assert (groups["dp_replicate"], groups[inner]) == ([1, 3], [2, 3])


def test_a_checkpoint_resumes_to_the_same_loss(tpu):
    assert tpu["resumed"]["steps"] == {"3": tpu["hsdp"]["steps"]["3"]}


def test_the_command_line_trains_on_the_device(tpu):
    assert re.search(r"the command line made [1-9]\d* device calls", tpu["output"])


def test_the_example_learns(tpu):
    losses = dict(re.findall(r"step: +(\d+).*?loss: +([\d.]+)", tpu["output"]))
    assert float(losses["3"]) < float(losses["1"])
