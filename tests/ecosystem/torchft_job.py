"""Runs a lighthouse and two slices, each under a tpurun of its own. `torchft_job.py NAME` runs one story.

torchft listens on every address and dials its host's name, so this needs namespaces for both.
"""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

from offline import EXAMPLES, TPURUN

LIGHTHOUSE = "127.0.0.1:29510"
COLLECTOR = ("127.0.0.1", 4318)
"""Where OpenTelemetry exports to by default."""
DEADLINE = time.monotonic() + 400


def start(stack, name, *command):
    with open(f"{name}.log", "w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
    stack.callback(process.terminate)
    process.log = Path(log.name)
    return process


def lighthouse(stack, least):
    command = [sys.executable, EXAMPLES / "lighthouse.py", "--bind", LIGHTHOUSE, "--least", least]
    until(start(stack, "lighthouse", *command), "listens at")


def until(process, pattern):
    while not re.search(pattern, text := process.log.read_text(), re.DOTALL):
        assert process.poll() is None and time.monotonic() < DEADLINE, f"no {pattern} in\n{text[-5000:]}"
        time.sleep(0.01)


def ended(*processes):
    for process in processes:
        assert process.wait(DEADLINE - time.monotonic()) == 0, process.log.read_text()[-5000:]


def one_is_killed(stack, *flags):
    def run(name, replica):
        program = [
            EXAMPLES / "slices.py",
            replica,
            "--steps",
            10,
            "--pause",
            0.4,
            "--save",
            f"{name}.pt",
            *flags,
        ]
        return start(stack, name, TPURUN, "--virtual", "v5p:1x2x1", *program)

    lighthouse(stack, 1)
    survivor = run("survivor", 0)
    until(survivor, "Finished quorum")
    victim = run("victim", 1)
    until(victim, r"(slices 2.*){2}")
    for pid in re.findall(r"process (\d+) is", victim.log.read_text()):
        os.kill(int(pid), signal.SIGKILL)
    assert victim.wait(60) != 0
    until(survivor, r"slices 2(.*slices 1){2}")
    ended(run("newcomer", 1), survivor)


def on_gloo(stack):
    lighthouse(stack, 2)
    command = [TPURUN, "--virtual", "v5e:1x1", __file__, "gloo_replica"]
    ended(*[start(stack, f"gloo-{replica}", *command, replica) for replica in range(2)])


def gloo_replica(replica):
    """A program that knows nothing of tpu-dist, with torchft's own DDP."""
    import torch
    import torchft

    torch.manual_seed(0)
    model, timeout = torch.nn.Linear(4, 3).to("tpu"), timedelta(seconds=120)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout),
        model.load_state_dict,
        model.state_dict,
        2,
        timeout=timeout,
        quorum_timeout=timeout,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=replica,
        init_sync=False,
    )
    parallel = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(3):
        optimizer.zero_grad()
        parallel((torch.arange(8.0).view(2, 4) / 8 + int(replica)).to("tpu")).square().mean().backward()
        optimizer.step()
    torch.save((manager.current_step(), model.weight.detach().cpu()), f"gloo-{replica}.pt")
    manager.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "gloo_replica":
        gloo_replica(sys.argv[2])
    else:
        os.environ.pop("TORCHFT_USE_OTEL", None)
        socket.sethostname("localhost")
        with contextlib.ExitStack() as stack, socket.create_server(COLLECTOR) as collector:
            globals()[sys.argv[1]](stack, *sys.argv[2:])
            assert not select.select([collector], [], [], 0)[0], "torchft has sent telemetry"
