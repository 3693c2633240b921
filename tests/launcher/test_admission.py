"""Who may join a job and use its store, between network namespaces."""

import subprocess
import sys

import pytest

from .etcd import Etcd
from .harness import PUPPET, TOKEN, column, require
from .network import SWITCH

# Hosts 0 and 1 also share a public subnet. Host 2 calls it from another.
PUBLIC, OUTSIDER = "203.0.113", "198.51.100.9"
# Has a command resolve names by the file `hosts`. `ip netns exec` gives it mounts of its own.
OWN_NAMES = ["sh", "-c", 'mount --bind hosts /etc/hosts && RES_OPTIONS=attempts:0 exec "$@"', "sh"]
STORE_CALL = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 30, (sys.argv[3], 0)) as store:
    try:
        store.sendall(b"\\0\\xce\\xf7\\x85\\x3c\\x0dping")
        print("served" if store.recv(4) == b"ping" else "dropped")
    except ConnectionError:
        print("dropped")
"""


@pytest.fixture(scope="module", autouse=True)
def public_addresses(shared_network):
    for host in 0, 1:
        shared_network.ip(host, f"address add {PUBLIC}.{host + 1}/24 dev eth0")
    shared_network.ip(2, f"address add {OUTSIDER}/32 dev eth0")
    shared_network.ip(2, f"route add {PUBLIC}.0/24 dev eth0 src {OUTSIDER}")
    shared_network.ip(0, f"route add {OUTSIDER}/32 dev eth0")


def listeners(network, host):
    command = [*network.inside(host), require("ss"), "-Hltn"]
    rows = subprocess.check_output(command, text=True, timeout=30).splitlines()
    return {row.split()[3].rsplit(":", 1)[0] for row in rows}


@pytest.mark.parametrize("platform", ["addresses", "Slurm"])
def test_with_no_token_only_the_platforms_hosts_join(lab, network, platform):
    def start(host, number):
        env = {"TPU_WORKER_HOSTNAMES": "10.77.0.1,10.77.0.2", "TPU_WORKER_ID": number}
        if platform == "Slurm":
            env = {"SLURM_STEP_NODELIST": "10.77.0.[1-2]", "SLURM_JOB_ID": 1, "SLURM_NODEID": number}
        return lab.tpurun("", inside=network.inside(host), env=env)

    first = start(0, 0)
    assert "is not among the hosts that" in (stranger := start(2, 1)).finish(1).err
    assert "TPU_DIST_TOKEN" in stranger.err and stranger.out == ""
    assert column([host.finish().workers(1)[0] for host in (start(1, 1), first)], "RANK") == ["0", "1"]
    assert "turned away 10.77.0.3" in first.err and "trusts" not in first.err


def test_a_listed_name_lets_in_the_address_that_it_comes_to_have(lab, network):
    names = lab.folder / "hosts"
    names.write_text("10.77.0.1 pod-0\n")

    def start(host, number):
        env = {"TPU_WORKER_HOSTNAMES": "pod-0,pod-1", "TPU_WORKER_ID": number}
        return lab.tpurun("", inside=[*network.inside(host), *OWN_NAMES], env=env)

    first, second, stranger = start(0, 0), start(1, 1), start(2, 1)
    second.expect("to let in this host.* pod-1 does not resolve")
    names.write_text("10.77.0.1 pod-0\n10.77.0.9 pod-1\n")
    second.expect("to let in this host.* pod-1 is 10.77.0.9")
    names.write_text("10.77.0.1 pod-0\n10.77.0.2 pod-1\n")
    assert column([host.finish().workers(1)[0] for host in (first, second)], "RANK") == ["0", "1"]
    assert stranger.out == "" and "turned away 10.77.0.3" in first.err


@pytest.mark.parametrize(
    "names", ["10.77.0.1 node1\n10.77.0.2 node2\n", ""], ids=["second interface", "not in DNS"]
)
def test_a_slurm_node_joins_from_an_address_that_is_not_its_names(lab, network, names):
    (lab.folder / "hosts").write_text(names)

    def start(host, number):
        env = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_JOB_ID": 1, "SLURM_NODEID": number}
        flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {PUBLIC}.1"
        return lab.tpurun(flags, inside=[*network.inside(host), *OWN_NAMES], env=env)

    first, stranger = start(0, 0), start(2, 1)
    first.expect(f"turned away {OUTSIDER}")
    workers = [host.finish().workers(1)[0] for host in (start(1, 1), first)]
    assert column(workers, "TPU_DIST_ADDR") == [f"{PUBLIC}.1", f"{PUBLIC}.2"] and stranger.out == ""


@pytest.mark.parametrize("own", ["127.0.1.1 a", "127.0.1.1 a\nfd77::1 a", "10.77.0.1 a\nfe80::1 a"])
def test_hosts_meet_whatever_their_own_names_mean_to_them(lab, network, own):
    def start(host, names):
        lab.script(names, f"{host}/hosts")
        inside = ["env", "-C", str(host), *network.inside(host), *OWN_NAMES]
        return lab.tpurun(
            f"--nnodes 2 --node-rank {host} --master-addr a --local-addr {'ab'[host]}", inside=inside
        )

    network.ip(0, "address replace fe80::1/64 dev eth0 nodad")
    hosts = [start(0, own + "\n"), start(1, "10.77.0.1 a\n127.0.1.1 b\n")]
    workers = [host.finish().workers(1)[0] for host in hosts]
    assert column(workers, "TPU_DIST_ADDR") == ["10.77.0.1", "10.77.0.2"]


@pytest.mark.parametrize(("token", "second"), [(None, 1), (TOKEN, 2)])
def test_with_no_list_a_public_host_needs_our_subnet_or_a_token(lab, network, token, second):
    def start(host):
        flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {PUBLIC}.1"
        return lab.tpurun(flags, inside=network.inside(host), env={"TPU_DIST_TOKEN": token})

    first = start(0)
    if not token:
        assert "neither on a private network" in (stranger := start(2)).finish(1).err
        assert "TPU_DIST_TOKEN" in stranger.err.splitlines()[-1] and stranger.out == ""
    assert column([host.finish().workers(1)[0] for host in (start(second), first)], "RANK") == ["0", "1"]


def test_a_private_host_of_another_subnet_needs_no_token(lab, network):
    network.ip(2, "address add 192.168.9.9/32 dev eth0")
    network.ip(2, "route add 10.77.0.1/32 dev eth0 src 192.168.9.9")
    network.ip(0, "route add 192.168.9.9/32 dev eth0")
    try:
        flags = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 10.77.0.1"
        hosts = [lab.tpurun(flags, inside=network.inside(host)) for host in (0, 2)]
        workers = [host.finish().workers(1)[0] for host in hosts]
        assert column(workers, "TPU_DIST_ADDR") == ["10.77.0.1", "192.168.9.9"]
    finally:
        network.ip(2, "address del 192.168.9.9/32 dev eth0")


@pytest.mark.parametrize("way", ["address", "localhost", "etcd"])
def test_the_store_serves_only_the_jobs_hosts_and_only_at_their_addresses(lab, network, way):
    flags = {0: "--master-addr localhost" if way == "localhost" else "--master-addr 10.77.0.1"}
    flags[1] = "--master-addr 10.77.0.1"
    if way == "etcd":
        etcd = Etcd(lab, host=SWITCH, inside=network.inside("switch")).ready()
        flags = dict.fromkeys(flags, f"--rdzv-backend etcd --rdzv-endpoint {etcd.endpoint}")

    def start(host):
        return lab.tpurun(
            f"--nnodes 2 --node-rank {host} {flags[host]}", PUPPET, "wait", inside=network.inside(host)
        )

    first = start(0)
    first.expect("waiting for")
    assert listeners(network, 0) == ({"*"} if way == "localhost" else {"10.77.0.1", "127.0.0.1"})
    [worker] = start(1).workers(1)
    first.workers(1)
    for host in 0, 1:
        assert listeners(network, host) == {f"10.77.0.{host + 1}", "127.0.0.1"}
    callers = [(0, "10.77.0.1"), (1, "10.77.0.2"), (1, f"{PUBLIC}.2"), (2, "10.77.0.3")]
    store = [sys.executable, "-c", STORE_CALL, worker["MASTER_ADDR"], worker["MASTER_PORT"]]
    answers = [lab.spawn(*network.inside(host), *store, source).finish().out for host, source in callers]
    assert answers == ["served\n"] * 3 + ["dropped\n"]
    first.expect("the store turned away 10.77.0.3")


def test_a_users_address_is_the_one_that_a_host_listens_at(lab, network):
    flags = "--nnodes 2 --master-addr 10.77.0.1 --node-rank"
    hosts = [
        lab.tpurun(
            f"{flags} {host}",
            PUPPET,
            "wait",
            inside=network.inside(host),
            env={"TPU_DIST_ADDR": f"{PUBLIC}.{host + 1}"},
        )
        for host in (0, 1)
    ]
    assert column([host.workers(1)[0] for host in hosts], "TPU_DIST_ADDR") == [f"{PUBLIC}.1", f"{PUBLIC}.2"]
    assert listeners(network, 0) == {"10.77.0.1", f"{PUBLIC}.1", "127.0.0.1"}
    assert listeners(network, 1) == {f"{PUBLIC}.2", "127.0.0.1"}
