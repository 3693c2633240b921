"""torchft's real Manager and lighthouse, against the same steps in one process on the CPU."""

import copy
import re
import sys

import pytest
import torch
from gpt import loss_of

from . import offline


def story(folder, *words):
    command = ["unshare", "--uts", sys.executable, offline.HERE / "torchft_job.py", *words]
    offline.run(folder, *command, GLOO_SOCKET_IFNAME="lo")


def replay(example, members, is_diloco):
    """The weights after one step for each list of slices."""

    def backward(model, number, replica):
        inputs, targets = example.batch_of(number, replica)
        return torch.autograd.grad(loss_of(model(inputs), targets), list(model.parameters()))

    def way_back(step, replica):
        own = copy.deepcopy(model)
        for local in range(example.LOCAL_STEPS):
            gradients = backward(own, step * example.LOCAL_STEPS + local, replica)
            for weight, gradient in zip(own.parameters(), gradients, strict=True):
                weight.data -= example.RATE * gradient
        return [(a - b).detach() for a, b in zip(model.parameters(), own.parameters(), strict=True)]

    model = example.make_model()
    rate = example.OUTER_RATE if is_diloco else example.RATE
    optimizer = torch.optim.SGD(model.parameters(), rate, example.MOMENTUM, nesterov=is_diloco)
    for step, replicas in enumerate(members):
        parts = [way_back(step, each) if is_diloco else backward(model, step, each) for each in replicas]
        for weight, *gradients in zip(model.parameters(), *parts, strict=True):
            weight.grad = sum(gradients) / len(gradients)
        optimizer.step()
    return {name: weight.detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--diloco"], marks=pytest.mark.long)], ids=["replicas", "diloco"]
)
def test_a_slice_goes_on_alone_and_the_killed_one_comes_back(tmp_path, flags):
    import tpu_dist.torchft  # noqa: F401, I001
    import slices

    story(tmp_path, "one_is_killed", *flags)
    logs = {name: (tmp_path / f"{name}.log").read_text() for name in ("survivor", "victim", "newcomer")}
    steps = re.findall(r"step +(\d+)  loss \S+  slices (\d)", logs["survivor"])
    assert [int(step) for step, _ in steps] == list(range(1, len(steps) + 1))
    assert re.fullmatch("1+2+11+2+", "".join(count for _, count in steps))
    assert logs["survivor"].count(" is rank ") == 2 and "took the weights" not in logs["survivor"]
    assert "took the weights" in logs["newcomer"]

    # In the step in which a slice takes the weights, it adds nothing of its own.
    healed = re.findall(r"took the weights for step (\d+)", logs["victim"] + logs["newcomer"])
    members = [[0, 1] if count == "2" and step not in healed else [0] for step, count in steps]
    survivor, newcomer = (torch.load(tmp_path / f"{name}.pt") for name in ("survivor", "newcomer"))
    torch.testing.assert_close(newcomer, survivor, rtol=0, atol=0)
    torch.testing.assert_close(survivor, replay(slices, members, bool(flags)), rtol=0, atol=1e-4)
    alone = replay(slices, [[0]] * len(members), bool(flags))
    assert max((survivor[name] - alone[name]).abs().max() for name in alone) > 1e-3


def test_torchfts_own_gloo_group_and_ddp_take_tpu_tensors(tmp_path):
    story(tmp_path, "on_gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(
            torch.cat([torch.arange(8.0).view(2, 4) / 8 + each for each in (0, 1)])
        ).square().mean().backward()
        optimizer.step()
    for replica in range(2):
        steps, weight = torch.load(tmp_path / f"gloo-{replica}.pt")
        assert steps == 3
        torch.testing.assert_close(weight, model.weight.detach())
