"""Each example, at a small size."""

import contextlib
import importlib
import io
import os
import re
import sys
import warnings
from unittest import mock

import gpt
import pytest
import tensor_parallel
import torch
import torch.distributed as dist
import tpu_dist
from pool import ROOT, run_job
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel


def example(name, *arguments):
    dist.destroy_process_group()
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.dict(os.environ, TPU_DIST_HANDSHAKE="compile"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        importlib.import_module(name).main()
    return output.getvalue()


def failing_example(name):
    with pytest.raises(tpu_dist.CollectiveMismatchError) as caught:
        example(name)
    dist.destroy_process_group()
    return str(caught.value)


def losses(pool, *arguments):
    """The first and the last loss that the example printed."""
    found = re.findall(r"(?:loss|to) (\d+\.\d+)", "".join(pool.run(example, *arguments)))
    return float(found[0]), float(found[-1])


def fits_a_sine(model, x):
    """Gives the parameters, and the loss of a step."""
    return model.parameters(), lambda step: nn.functional.mse_loss(model(x), x.sin())


def whole_layers():
    model = nn.Sequential(tensor_parallel.Layer(), tensor_parallel.Layer())
    return fits_a_sine(model, torch.randn(32, tensor_parallel.WIDTH))


def all_stages():
    x = torch.randn(32, 16)
    stages = (nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)) for _ in range(4))
    return fits_a_sine(nn.Sequential(*stages), x)


def whole_batches():
    text = gpt.Text(None, 16)
    model = gpt.GPT(len(text.letters), 16, width=32, layers=1)

    def loss_at(step):
        inputs, targets = text.batch(step, 16)
        return gpt.loss_of(model(inputs), targets)

    return model.parameters(), loss_at


@pytest.mark.parametrize(
    ("arguments", "reference", "rate"),
    [
        (("tensor_parallel", "--layers", 2), whole_layers, 0.05),
        (("pipeline",), all_stages, 0.5),
        (("train_sharded", "--tensor", 2), whole_batches, 0.3),
    ],
)
def test_it_learns_what_one_process_does(ranks, arguments, reference, rate):
    torch.manual_seed(0)
    parameters, loss_at = reference()
    optimizer, printed = torch.optim.SGD(parameters, lr=rate), []
    for step in range(5):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        optimizer.step()
        printed.append(loss.item())
    assert printed[-1] < printed[0]
    assert losses(ranks, *arguments, "--steps", 5) == pytest.approx((printed[0], printed[-1]), abs=1e-4)


def test_the_demo_learns_and_its_ranks_do_not_warn_of_a_timer(ranks):
    first, last = losses(ranks, "train_gpt", "--steps", 3)
    assert last < first
    # torch says it once in a process, so an earlier test may have been the first.
    assert "Time stats" not in ranks.log.read_text(errors="replace")


def warns_at_every_step():
    from tpu_dist._patches import ddp_timer

    before = vars(dist.Logger)["set_runtime_stats_and_log"]
    # As when the first group is made in a fake mode.
    with FakeTensorMode():
        ddp_timer.silence()
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            warnings.warn("the program's own", stacklevel=1)
    dist.Logger.set_runtime_stats_and_log = before
    return [str(warning.message) for warning in caught]


def test_hiding_ddps_warning_does_not_repeat_the_programs_own(ranks):
    assert ranks.run(warns_at_every_step) == [["the program's own"]] * 4


def test_the_planted_mismatch_is_named_with_its_line(ranks):
    source = (ROOT / "examples/mismatch.py").read_text().splitlines()
    line = source.index("    dist.all_reduce(gradient)") + 1
    for message in ranks.run(failing_example, "mismatch"):
        assert re.search(rf"rank 2 +all_reduce sum bf16\[1023, 512\] on tpu +mismatch.py:{line}\b", message)


@pytest.mark.parametrize("name", ["ring_attention", "experts"])
def test_it_equals_one_process_fused_and_on_the_device(ranks, name):
    for output in ranks.run(example, name):
        error, rest = output.removeprefix("error ").split(", ", 1)
        assert float(error) < 1e-4 and rest == "2 graphs fused, 0 bytes through the host\n", output


def test_a_run_on_two_slices_resumes_on_one(ranks, two_slices, tmp_path):
    common = ("train_sharded", "--steps", 5, "--checkpoint", tmp_path / "saved")
    first, _ = losses(two_slices, *common, "--replicas", 2)
    assert losses(ranks, *common)[0] < first - 0.1


@pytest.mark.long
def test_replicas_that_lose_rank_0_learn_as_those_that_lose_none(ranks):
    _, whole = losses(ranks, "replicas", "--steps", 10)
    program = (ROOT / "examples/replicas.py", "--steps", 10, "--kill", 0)
    code, output = run_job("--virtual", "v5e:2x2", "--max-lost-workers", 1, *program)
    last = re.search(r"\[rank1\]: step  10  loss (\S+)  3 replicas", output)
    assert code == 0 and last and float(last[1]) == pytest.approx(whole, abs=1e-3), output


def test_the_rust_example_needs_no_pytorch():
    code, output = run_job(
        "--virtual", "v5e:2x2", "--no-python", ROOT / "target/release/examples/pjrt_collectives"
    )
    assert code == 0, output
    assert re.findall(r"\[rank1\]: (.*)", output) == [
        "all_reduce [60.0, 64.0, 68.0, 72.0]",
        "all_gather [0.0, 10.0, 20.0, 30.0]",
        "reduce_scatter [31.0]",
        "all_to_all [1.0, 11.0, 21.0, 31.0]",
        "broadcast [30.0, 31.0, 32.0, 33.0]",
        "equal graphs: fused [15.0, 16.0, 17.0, 18.0]",
        "unequal graphs: split [15.0, 16.0, 17.0, 18.0]",
    ]
