"""Three hosts in network namespaces train with checkpoints while workers, hosts, links and etcd fail."""

import importlib.util
import os
import re
import signal

import pytest

from .etcd import Etcd
from .harness import HERE, PUPPET, TOKEN, Lab, alive, column, free_port, until
from .network import SWITCH

TRAIN = HERE / "workers" / "train.py"
BACKEND = "tpu_dist" if importlib.util.find_spec("tpu_dist") else "gloo"
STEPS = 30
# Longer than on loopback, because three interpreters may be importing torch on two cores.
CONF = "keep_alive_interval=0.5,keep_alive_max_attempt=8,heartbeat_timeout=1"


class Training:
    def __init__(self, lab, network, flags):
        self.lab, self.network, self.flags = lab, network, flags
        self.hosts, self.workers, self.allowed = {}, {}, 0
        (lab.folder / "allowed").write_text("0")
        for host in range(3):
            self.boot(host)

    def boot(self, host):
        flags = f"--shutdown-timeout 1 --max-restarts 3 {self.flags.format(host=host)}"
        env = {"TPU_DIST_TOKEN": TOKEN, "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": 1}
        program = [TRAIN, BACKEND, self.lab.folder, STEPS]
        self.hosts[host] = self.lab.tpurun(flags, *program, inside=self.network.inside(host), env=env)

    def resumes(self, hosts, restarts):
        """Waits for a new attempt on these hosts, checks that no older worker lives, and trains a little."""
        earlier = [worker["pid"] for worker in self.workers.values()]
        pattern = rf"resumed: world {len(hosts)} restarts {restarts} rank (\d+) step (\d+) pid (\d+)\n"
        for host in hosts:
            rank, step, pid = map(int, self.hosts[host].expect(pattern)[-1])
            assert step == self.allowed // 4 * 4
            self.workers[host] = {"rank": rank, "pid": pid}
        assert not any(map(alive, earlier))
        self.advance(self.allowed + 5, hosts)

    def advance(self, step, hosts):
        self.allowed = step
        (self.lab.folder / "allowed").write_text(str(step))
        for host in hosts:
            self.hosts[host].expect(f"step {step} loss")

    def power_off(self, host):
        self.network.unplug(host)
        self.hosts[host].kill()

    def final_loss(self, hosts):
        self.advance(STEPS, hosts)
        [loss] = {re.findall(rf"step {STEPS} loss (.*)", self.hosts[host].finish().out)[-1] for host in hosts}
        return float(loss)


@pytest.fixture(scope="module")
def undisturbed(shared_network, tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("undisturbed"))
    try:
        training = Training(lab, shared_network, "--nnodes 3 --node-rank {host} --master-addr 10.77.0.1")
        return pytest.approx(training.final_loss(range(3)), rel=1e-9)
    finally:
        lab.close()


@pytest.mark.long
def test_static_rendezvous(lab, undisturbed, network):
    training = Training(
        lab, network, f"--nnodes 3 --node-rank {{host}} --master-addr 10.77.0.1 --rdzv-conf {CONF}"
    )
    training.resumes([0, 1, 2], restarts=0)
    os.kill(training.workers[0]["pid"], signal.SIGKILL)
    training.resumes([0, 1, 2], restarts=1)

    training.hosts[1].kill()
    training.boot(1)
    training.resumes([0, 1, 2], restarts=2)

    network.unplug(2)
    training.hosts[2].expect("lost the coordinator")
    training.hosts[0].expect("waiting for node rank 2")
    network.plug(2)
    training.resumes([0, 1, 2], restarts=3)
    assert training.final_loss([0, 1, 2]) == undisturbed


@pytest.mark.long
def test_c10d_rendezvous(lab, undisturbed, network):
    training = Training(
        lab, network, f"--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint 10.77.0.1 --rdzv-conf {CONF}"
    )
    training.resumes([0, 1, 2], restarts=0)
    os.kill(training.workers[1]["pid"], signal.SIGKILL)
    training.resumes([0, 1, 2], restarts=1)

    network.unplug(1)
    training.resumes([0, 2], restarts=2)
    training.power_off(2)
    training.hosts[0].expect("restart 3 of 3")
    network.plug(1)
    training.resumes([0, 1], restarts=3)
    assert training.final_loss([0, 1]) == undisturbed


def test_etcd_rendezvous(lab, undisturbed, network):
    etcd = Etcd(lab, host=SWITCH, inside=network.inside("switch")).ready()
    flags = f"--nnodes 2:3 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint} --rdzv-conf {CONF},ttl=6"
    training = Training(lab, network, flags)
    training.resumes([0, 1, 2], restarts=0)
    etcd.restart()
    os.kill(training.workers[2]["pid"], signal.SIGKILL)
    training.resumes([0, 1, 2], restarts=1)

    # Rank 0 is on the coordinator's host, whose loss only etcd can make good.
    coordinator, second, third = sorted(range(3), key=lambda host: training.workers[host]["rank"])
    network.unplug(coordinator)
    training.resumes([second, third], restarts=2)
    training.hosts[third].kill()
    network.plug(coordinator)
    training.resumes([coordinator, second], restarts=3)
    assert training.final_loss([coordinator, second]) == undisturbed


def test_without_its_coordinator_a_built_in_job_stops_and_says_why(lab, network):
    flags = "--nnodes 1:3 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint [fd77::1]:29401"
    flags += f" --rdzv-conf {CONF},read_timeout=1"
    hosts = [lab.tpurun(flags, PUPPET, "wait", inside=network.inside(host)) for host in range(3)]
    workers = [host.workers(1)[0] for host in hosts]
    assert column(workers, "MASTER_ADDR") == ["fd77::1"] * 3
    assert [worker["TPU_DIST_ADDR"] for worker in workers] == ["fd77::1", "fd77::2", "fd77::3"]
    network.unplug(0)
    for host in hosts[1:]:
        assert re.search(
            r"gave up after 1 s of waiting for the coordinator.*\[fd77::1\]:29401", host.finish(1).err
        )
    until(lambda: not any(alive(worker["pid"]) for worker in workers), lambda: "the first workers to end")


@pytest.mark.skipif(BACKEND != "tpu_dist", reason="tpu_dist is not installed")
def test_a_virtual_slice_spans_two_hosts(lab, network):
    script = lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group()
        value = torch.tensor([1.0, 10.0]).mul(dist.get_rank() + 1).to("tpu")
        dist.all_reduce(value)
        import tpu_dist
        print(value.cpu().tolist(), "on the device:", tpu_dist.stats()["device_calls"] > 0)
        dist.destroy_process_group()
    """)
    flags = f"--virtual v5p:1x2x1 --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 10.77.0.1:{free_port()}"
    env = {"TPU_DIST_TOKEN": TOKEN, "TORCH_DEVICE_BACKEND_AUTOLOAD": None}
    hosts = [lab.tpurun(flags, script, inside=network.inside(host), env=env) for host in range(2)]
    assert [host.finish().out for host in hosts] == [
        f"[rank{rank}]: [3.0, 30.0] on the device: True\n" for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("backend", "name"), [("static", "localhost"), ("static", "0.0.0.0"), ("c10d", "0.0.0.0")]
)
def test_the_first_host_may_call_itself_by_a_local_name(lab, network, backend, name):
    flags = f"--nnodes 2 --rdzv-backend {backend} --node-rank"
    hosts = [
        lab.tpurun(f"{flags} {host} --rdzv-endpoint {address}:29555", inside=network.inside(host))
        for host, address in enumerate([name, "10.77.0.1"])
    ]
    assert column([each.finish().workers(1)[0] for each in hosts], "MASTER_ADDR") == ["10.77.0.1"] * 2
