"""TorchTitan's recipes on two virtual slices, against runs on CPU over gloo."""

import json
import re

import pytest
import torch

from . import offline

pytestmark = pytest.mark.timeout(1800)
# Each run's reference, which has the same batches, and the tolerances of its losses and its gradients.
RUNS = {
    "hsdp": ("hsdp", 1e-4, 1e-3),
    "tp": ("tp", 1e-4, 1e-3),
    "pp": ("pp", 1e-4, 1e-3),
    "cp": ("tp", 1e-4, 1e-3),
    "ulysses": ("tp", 1e-4, 1e-3),
    "bf16": ("hsdp", 5e-3, 5e-2),
    # TorchTitan's experts always compute in bf16.
    "ep": ("moe", 1e-3, 5e-2),
}
SHORT = ("hsdp", "tp", "pp")


def case(name, *more):
    return pytest.param(name, *more, marks=() if name in SHORT else pytest.mark.long)


@pytest.fixture(scope="module")
def runs(request):
    """One job makes them all, and leaves out the long ones unless a test of theirs was selected."""
    own = [item for item in request.session.items if item.module is request.module]
    return list(RUNS if any(item.get_closest_marker("long") for item in own) else SHORT)


def job(folder, flags, *arguments, **variables):
    """The results of a rank in the pipeline's last stage, since only that knows the loss."""
    program = offline.HERE / "titan_job.py"
    output = offline.run(folder, offline.TPURUN, *flags, program, *arguments, timeout=1200, **variables)
    results = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]
    last = next(each for rank, each in enumerate(results) if each["pp"]["groups"]["pp"][-1] == rank)
    return last | {"output": output, "folder": folder}


@pytest.fixture(scope="module")
def tpu(tmp_path_factory, runs):
    return job(
        tmp_path_factory.mktemp("tpu"), ["--virtual", "v5p:1x2x1", "--slices", "2"], "tpu", *runs, "resumed"
    )


@pytest.fixture(scope="module")
def gloo(tmp_path_factory, runs):
    references = sorted({RUNS[name][0] for name in runs})
    folder, flags = tmp_path_factory.mktemp("cpu"), ["--nproc-per-node", "4"]
    return job(folder, flags, "cpu", *references, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


@pytest.mark.parametrize("name", [*map(case, RUNS)])
def test_losses_and_gradient_norms_are_those_of_gloo(tpu, gloo, name):
    reference, tolerance, _ = RUNS[name]
    ours, theirs = tpu[name], gloo[reference]
    assert (ours["device"], ours["backend"], theirs["backend"]) == ("tpu", "tpu_dist", "gloo")
    assert ours["stats"]["device_calls"] > 0
    assert ours["steps"]["3"][0] < ours["steps"]["1"][0]
    for step in "123":
        assert ours["steps"][step] == pytest.approx(theirs["steps"][step], rel=tolerance)


def gradients(run, name):
    """Each parameter's, step by step. A pipeline's ranks hold different ones."""
    saved = [torch.load(run["folder"] / f"gradients-{name}-{rank}.pt") for rank in range(4)]
    return {key: steps for own in saved for key, steps in own.items()}


@pytest.mark.parametrize("name", [*map(case, RUNS)])
def test_every_gradient_of_every_step_is_that_of_gloo(tpu, gloo, name):
    reference, _, tolerance = RUNS[name]
    ours, theirs = gradients(tpu, name), gradients(gloo, reference)
    assert ours.keys() == theirs.keys() and {len(steps) for steps in theirs.values()} == {3}
    for key, steps in theirs.items():
        for got, wanted in zip(ours[key], steps, strict=True):
            assert (got - wanted).norm() < tolerance * wanted.norm(), key


@pytest.mark.parametrize(
    ("name", "outer", "inner"),
    [case("hsdp", "dp_replicate", "dp_shard"), case("pp", "pp", "dp_shard")]
    + [case(name, "dp_replicate", name) for name in ("tp", "cp", "ep")],
)
def test_only_replicas_or_else_stages_cross_slices(tpu, name, outer, inner):
    slices = {axis: [rank // 2 for rank in ranks] for axis, ranks in tpu[name]["groups"].items()}
    assert sorted(slices[outer]) == [0, 1] and slices[inner] in ([0, 0], [1, 1])


@pytest.mark.parametrize("name", [*map(case, RUNS)])
def test_a_step_is_promised_to_be_in_lockstep_and_stays_on_the_device_unless_it_is_a_pipelines(tpu, name):
    assert tpu[name]["promises"] == [name != "pp"]
    if name != "pp":
        assert tpu[name]["stats"]["staged_bytes"] == 0


@pytest.mark.parametrize("name", [*map(case, ("hsdp", "tp", "pp", "bf16"))])
def test_attention_runs_in_the_recipes_own_precision(tpu, name):
    assert tpu[name]["attention_types"] == ["torch.bfloat16" if name == "bf16" else "torch.float32"]


@pytest.mark.long
def test_the_recipes_regions_are_compiled(tpu):
    assert 0 == tpu["hsdp"]["graphs"] < tpu["tp"]["graphs"] < tpu["bf16"]["graphs"]


@pytest.mark.long
def test_experts_see_one_shape_at_every_step(tpu):
    assert len(tpu["ep"]["expert_rows"]) == 1


def test_a_checkpoint_resumes_to_the_same_loss(tpu):
    assert tpu["resumed"]["steps"] == {"3": tpu["hsdp"]["steps"]["3"]}


def test_the_example_learns(tpu):
    losses = dict(re.findall(r"step: +(\d+).*?loss: +([\d.]+)", tpu["output"]))
    assert float(losses["3"]) < float(losses["1"])


def test_attention_is_that_of_float64_or_is_refused_and_no_precision_is_changed(tmp_path):
    program = offline.HERE / "titan_attention_job.py"
    assert "all checks hold" in offline.run(tmp_path, offline.TPURUN, "--virtual", "v5e:1x1", program)


@pytest.mark.long
def test_windows_and_crowded_experts_on_a_slice_with_two_axes(tmp_path):
    output = offline.run(
        tmp_path, offline.TPURUN, "--virtual", "v5e:2x2", offline.HERE / "titan_parts_job.py"
    )
    assert output.count("all parts hold") == 4, output
