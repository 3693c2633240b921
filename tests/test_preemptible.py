"""`examples/preemptible.py` on two hosts, preempted at random moments. `PREEMPTIONS=20` asks for more."""

import os
import random
import re
import signal
import time

import gpt
import pytest
import torch
from launcher.harness import Lab, free_port
from pool import ROOT

PREEMPTIONS = int(os.environ.get("PREEMPTIONS", "3"))
# Enough that no run reaches the end before its signal.
STEPS = 40 * PREEMPTIONS
LOSS = r"step (\d+)  loss (\S+)"


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    del lab.env["TORCH_DEVICE_BACKEND_AUTOLOAD"]
    yield lab
    lab.close()


def start(lab, folder):
    flags = f"--nnodes 2 --master-port {free_port()} --virtual v5p:1x2x1 --shutdown-timeout 120"
    program = (ROOT / "examples/preemptible.py", folder, "--steps", STEPS, "--save-every", 7)
    return [lab.tpurun(f"{flags} --node-rank {host}", *program) for host in range(2)]


def preempt(hosts, chance, number):
    """The first three are in training, on each host and on both. Later ones may come during start-up too."""
    if number < 3 or chance.random() < 0.75:
        hosts[0].expect(LOSS, chance.randrange(1, 12))
        time.sleep(chance.uniform(0, 0.2))
    else:
        time.sleep(chance.uniform(1, 8))
    for host in [hosts[1:], hosts, hosts[:1]][number % 3]:
        host.popen.send_signal(signal.SIGTERM)
    for host in hosts:
        assert host.popen.wait(200) == 128 + signal.SIGTERM, hosts
    if number < 3:
        assert "stopped after step" in hosts[0].out, hosts
        assert all("Traceback" not in host.err for host in hosts), hosts


def first_losses_on_the_cpu(count):
    torch.manual_seed(0)
    text = gpt.Text(None, 16)
    model = gpt.GPT(len(text.letters), 16, width=32, layers=1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for step in range(count):
        halves = [gpt.loss_of(model(x), y) for x, y in (text.batch(step, 16, part, 2) for part in range(2))]
        (sum(halves) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(halves[0].item())
    return losses


@pytest.mark.long
def test_it_repeats_no_step_and_ends_with_the_losses_of_an_unbroken_run(lab):
    chance, losses = random.Random(0), []
    for number in range(PREEMPTIONS):
        preempt(hosts := start(lab, "broken"), chance, number)
        losses += re.findall(LOSS, hosts[0].out)
    assert 0 < len(losses) < STEPS
    (last, _), (unbroken, _) = (
        [host.finish(timeout=900) for host in start(lab, folder)] for folder in ("broken", "unbroken")
    )
    assert losses + re.findall(LOSS, last.out) == re.findall(LOSS, unbroken.out)
    assert [int(step) for step, _ in re.findall(LOSS, unbroken.out)] == list(range(1, STEPS + 1))
    assert [float(loss) for _, loss in losses[:3]] == pytest.approx(first_losses_on_the_cpu(3), abs=1e-3)
