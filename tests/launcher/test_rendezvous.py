"""Several tpuruns on loopback, with the built-in rendezvous."""

import contextlib
import os
import signal
import socket
import threading
from pathlib import Path

import pytest

from .harness import BRISK, PUPPET, TOKEN, TPURUN, alive, by_rank, column, free_port, until


class Job:
    """Starts the hosts of one job. The first coordinates."""

    def __init__(self, lab, flags, backend="c10d", conf=BRISK, host="127.0.0.1", env=None, program=PUPPET):
        self.lab, self.backend, self.conf, self.started, self.program = lab, backend, conf, 0, program
        self.port, self.env = free_port(), {"TPU_DIST_TOKEN": TOKEN, **(env or {})}
        self.flags = (
            f"--rdzv-backend {backend} --rdzv-endpoint {host}:{self.port} --shutdown-timeout 1 {flags}"
        )

    def host(self, flags="", wait=True, env=None):
        own = f"{self.conf} --node-rank {self.started}"
        if self.backend == "c10d":
            own = f"{self.conf},is_host={self.started == 0}"
        self.started += 1
        program = [self.program, "wait"] if wait else [self.program]
        return self.lab.tpurun(
            f"{self.flags} --rdzv-conf {own} {flags}", *program, env=self.env | (env or {})
        )


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_ranks_follow_hosts_and_roles(lab, backend):
    job = Job(lab, "--nnodes 3", backend)
    shapes = [(2, "trainer"), (1, "reader"), (3, "trainer")]
    hosts = [
        job.host(f"--nproc-per-node {n} --role {role} --node-rank {i}", False)
        for i, (n, role) in enumerate(shapes)
    ]
    workers = [
        worker for host, (n, _) in zip(hosts, shapes, strict=True) for worker in host.finish().workers(n)
    ]
    for name, values in {
        "RANK": "012345",
        "LOCAL_RANK": "010012",
        "GROUP_RANK": "001222",
        "ROLE_RANK": "010234",
        "WORLD_SIZE": "666666",
        "GROUP_WORLD_SIZE": "333333",
        "ROLE_WORLD_SIZE": "551555",
    }.items():
        assert "".join(column(workers, name)) == values, name
    assert set(column(workers, "MASTER_PORT")) == {str(job.port)}
    assert set(column(workers, "TPU_DIST_ADDR")) == {"127.0.0.1"}
    assert set(column(workers, "TPU_DIST_TOKEN")) == {None}
    assert len(set(column(workers, "TPU_DIST_JOB_SECRET"))) == 1


def test_64_hosts_meet_with_one_command_line(lab):
    flags = f"--nnodes 64 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()} --no-python"
    hosts = [lab.tpurun(flags, "printenv", "RANK") for _ in range(64)]
    assert sorted(int(host.finish().out.split()[1]) for host in hosts) == list(range(64))
    assert all(host.err.count("trusts the network") == 1 for host in hosts)


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.parametrize("address", ["127.0.0.1", "[::1]"])
def test_numeric_addresses_need_no_resolver(lab, no_dns, backend, address):
    if address == "[::1]" and not Path("/proc/net/if_inet6").exists():
        pytest.skip("this kernel has no IPv6")
    job = Job(lab, "--nnodes 2", backend, host=address, env=no_dns)
    for worker in [host.workers(1)[0] for host in (job.host(), job.host())]:
        assert worker["MASTER_ADDR"] == worker["TPU_DIST_ADDR"] == address.strip("[]")
        socket.create_connection((worker["MASTER_ADDR"], worker["MASTER_PORT"]), timeout=30).close()
    assert not (lab.folder / "lookups").exists()


def test_an_unreachable_endpoint_gives_one_message(lab, no_dns):
    flags, env = "--nnodes 2 --node-rank 1 --rdzv-conf join_timeout=1", {"TPU_DIST_TOKEN": TOKEN}
    port = free_port()
    closed = lab.tpurun(f"{flags} --master-port {port}", env=env)
    unnamed = lab.tpurun(f"{flags} --master-addr head.invalid", env=env | no_dns)
    etcd = lab.tpurun(f"{flags} --rdzv-backend etcd --rdzv-endpoint 127.0.0.1:{port}", env=env)
    closed.refused("gave up after 1 s", f"127.0.0.1:{port}", "connection refused", code=1)
    unnamed.refused("head.invalid:29500", "does not resolve", code=1)
    etcd.refused(f"etcd at 127.0.0.1:{port}", "refused", code=1)


@pytest.mark.parametrize(
    ("answer", "words"), [(b"HTTP/1.1 400 No\r\n", "is not a tpurun"), (b"TPURUN\x09\x00", "another version")]
)
def test_a_stranger_at_the_endpoint_is_recognised(lab, answer, words):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        flags = f"--nnodes 2 --node-rank 1 --master-port {server.getsockname()[1]}"
        host = lab.tpurun(flags, env={"TPU_DIST_TOKEN": TOKEN})
        with server.accept()[0] as connection:
            connection.sendall(answer)
            host.refused(words, code=1)


def test_a_waiting_host_says_for_whom(lab):
    job = Job(lab, "--nnodes 4", "static", conf="join_timeout=5")
    for host in job.host(), job.host("--node-rank 2"):
        assert "tpurun: waiting for node rank 1, node rank 3\n" in host.finish(1).err
        assert host.err.endswith("gave up after 5 s (join_timeout) of waiting for node rank 1, node rank 3\n")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nnodes 4 --nproc-per-node 1", "disagree on the topology"),
        ("--virtual v6e:2x2", "virtual v6e:2x2"),
        ("--max-restarts 1", "disagree on the restart limit"),
    ],
)
def test_hosts_that_disagree_all_say_so(lab, flags, words):
    job = Job(lab, "--nnodes 2 --virtual v5e:2x2", env=lab.fake_virtual_slice())
    for host in job.host(), job.host(flags):
        host.refused(words, code=1)


def test_hosts_that_disagree_on_size_or_rank_all_say_so(lab):
    job = Job(lab, "--nnodes 2")
    for host in job.host(), job.host("--nnodes 1:3"):
        host.refused("disagree on the size (--nnodes)", "has 2", "has 1:3", code=1)
    job = Job(lab, "--nnodes 3", "static")
    for host in job.host(), job.host(), job.host("--node-rank 1"):
        host.refused("both claim to be node rank 1", code=1)


def test_hosts_that_disagree_on_version_all_say_so(lab):
    version = lab.spawn(TPURUN, "--version").finish().out.split()[-1]
    other = lab.folder / "other"
    other.write_bytes(Path(TPURUN).read_bytes().replace(version.encode(), version[:-1].encode() + b"x"))
    other.chmod(0o755)
    job = Job(lab, "--nnodes 2")
    first = job.host()
    second = lab.spawn(other, *job.flags.split(), "--rdzv-conf", "is_host=0", PUPPET, env=job.env)
    for host in first, second:
        host.refused("disagree on the version", version, f"{version[:-1]}x", code=1)


def test_only_holders_of_the_token_can_join(lab):
    job = Job(lab, "--nnodes 2")
    first = job.host(wait=False)
    job.host(env={"TPU_DIST_TOKEN": TOKEN + "!"}).refused("different job token", code=1)
    assert "has a job token, but this host has none" in job.host(env={"TPU_DIST_TOKEN": None}).finish(1).err
    job.host("--rdzv-id other").refused('is in the job "none", not "other"', code=1)
    job.host(env={"TPU_DIST_TOKEN": "short"}).refused("fewer than 16")
    (lab.folder / "token").write_bytes(f"{TOKEN}\r\n".encode("utf-8-sig"))
    job.host("--token-file token", wait=False, env={"TPU_DIST_TOKEN": None}).finish()
    assert "turned away 127.0.0.1" in first.finish().err and "trusts" not in first.err


@pytest.mark.parametrize("token", [TOKEN, None])
def test_a_listener_can_read_nothing_with_a_token_or_without(lab, token):
    job, traffic = Job(lab, "--nnodes 2 --rdzv-id hidden", env={"TPU_DIST_TOKEN": token}), []

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                traffic.append(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def dial():
        with contextlib.suppress(OSError):
            return socket.create_connection(("127.0.0.1", job.port), timeout=60)

    first = job.host(wait=False)
    with socket.create_server(("127.0.0.1", 0)) as tap, until(dial, lambda: "the coordinator") as far:
        tap.settimeout(60)
        second = job.host(f"--rdzv-endpoint 127.0.0.1:{tap.getsockname()[1]}", wait=False)
        with tap.accept()[0] as near:
            for pair in (near, far), (far, near):
                threading.Thread(target=copy, args=pair, daemon=True).start()
            secret = second.finish().workers(1)[0]["TPU_DIST_JOB_SECRET"]
    assert first.finish().workers(1)[0]["TPU_DIST_JOB_SECRET"] == secret
    heard = b"".join(traffic)
    as_list = str(list(bytes.fromhex(secret))).replace(" ", "")
    words = [TOKEN, secret, as_list, "nonce", "world_size", "hidden"]
    assert len(heard) > 2000 and not any(word.encode() in heard for word in words)


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_the_restart_limit_is_the_whole_jobs(lab, backend):
    job = Job(lab, "--nnodes 2 --max-restarts 1", backend)
    hosts = [job.host(), job.host()]
    first = [host.workers(1)[0] for host in hosts]
    lab.tell(first[0], "sys.exit(3)")
    second = [host.workers(2)[1] for host in hosts]
    assert column(second, "TORCHELASTIC_RESTART_COUNT") == ["1", "1"]
    lab.tell(second[1], "raise MemoryError('on the other host')")
    for host in hosts:
        summary = host.finish(1).err.split("the job failed: ")[1]
        assert summary.startswith("rank 1 ") and "used its 1 restart" in summary
        assert "MemoryError: on the other host" in summary and host.out.count("started") == 2


@pytest.mark.parametrize(
    ("how", "victim", "words"),
    [
        ("SIGTERM", 0, "stopped by SIGTERM"),
        ("SIGKILL", 1, "stopped by SIGKILL"),
        ("crash", 0, "which coordinated the job, is gone"),
        ("crash", 1, "closed its connection"),
        ("freeze", 0, "gave up after 1 s of waiting for the coordinator"),
        ("freeze", 1, "silent for 3 s"),
    ],
)
def test_a_host_that_ends_while_the_job_finishes_does_not_strand_the_other(lab, how, victim, words):
    job = Job(lab, "--nnodes 2 --max-restarts 3", conf=f"{BRISK},read_timeout=1,heartbeat_timeout=1")
    hosts = [job.host(), job.host()]
    workers = [host.workers(1)[0] for host in hosts]
    lab.tell(workers[1 - victim], "sys.exit()")
    hosts[1 - victim].expect("waiting for the workers on .* to finish")
    agent = workers[victim]["ppid"]
    pid, name = {"crash": (agent, "SIGKILL"), "freeze": (agent, "SIGSTOP")}.get(how, (hosts[victim].pid, how))
    os.kill(pid, getattr(signal, name))
    try:
        why = hosts[1 - victim].finish(1, timeout=30).err.splitlines()[-1]
    finally:
        if how == "freeze":
            os.kill(agent, signal.SIGKILL)
    assert words in why


def test_a_host_that_dies_while_workers_are_stopping_does_not_strand_the_other(lab):
    job = Job(lab, "--nnodes 2 --shutdown-timeout 600")
    hosts = [job.host(), job.host()]
    failing, deaf = [host.workers(1)[0] for host in hosts]
    lab.tell(deaf, "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); print('deaf')")
    hosts[1].expect("deaf")
    lab.tell(failing, "sys.exit(3)")
    hosts[1].expect("stopping this host's workers")
    os.kill(deaf["ppid"], signal.SIGKILL)
    assert "closed its connection\n  first failure: rank 0" in hosts[0].finish(1, timeout=30).err


def test_an_elastic_job_grows_and_shrinks_on_notice_for_free(lab):
    job = Job(lab, "--nnodes 1:2 --max-restarts 1 --rdzv-id elastic", conf=f"{BRISK},last_call_timeout=0")
    first = job.host()
    first.workers(1)
    second = job.host()
    second.workers(1), first.workers(2)
    spare = job.host()
    spare.expect("waiting for a place in the job")
    spare.popen.terminate()
    spare.finish(143)
    second.popen.terminate()
    seen = [(worker["WORLD_SIZE"], worker["TORCHELASTIC_RESTART_COUNT"]) for worker in first.workers(3)]
    assert seen == [("1", "0"), ("2", "0"), ("1", "0")]
    lab.release()
    assert first.finish().out.count("started") == 3


def test_virtual_slices_span_hosts_and_come_and_go_whole(lab):
    flags = "--nnodes 1:4 --virtual v5e:2x2 --slices 2 --max-restarts 1"
    job = Job(lab, flags, conf=f"{BRISK},last_call_timeout=600", env=lab.fake_virtual_slice())
    hosts = [job.host(f"--local-addr 127.0.0.{n + 1} --node-rank {n}") for n in range(4)]
    workers = by_rank(worker for host in hosts for worker in host.workers(2))
    assert "".join(column(workers, "MEGASCALE_SLICE_ID")) == "00001111"
    assert (
        workers[7]["TORCH_TPU_SLICEBUILDER_ADDRESSES"]
        == "127.0.0.3:8070,127.0.0.3:8071,127.0.0.4:8070,127.0.0.4:8071"
    )
    hosts[3].kill()
    smaller = [worker for host in hosts[:2] for worker in host.workers(4)[2:]]
    assert not any(alive(worker["pid"]) for worker in workers)
    assert (
        column(smaller, "WORLD_SIZE") == ["4"] * 4 and column(smaller, "MEGASCALE_NUM_SLICES") == [None] * 4
    )
    lab.release()
    assert hosts[2].finish().out.count("started") == 2


def test_with_no_id_only_hosts_with_the_same_script_meet(lab):
    flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-conf is_host="
    env = {"TPU_DIST_TOKEN": TOKEN}
    first = lab.tpurun(f"{flags}1", lab.script("print('ours')", "here/train.py"), "--host=0", env=env)
    for name, words in {
        "other.py": 'runs "train.py", not "other.py"',
        "train.py": 'under the name "train.py"',
    }.items():
        lab.tpurun(f"{flags}0", lab.script("print('theirs')", name), env=env).refused(
            words, "--rdzv-id", code=1
        )
    second = lab.tpurun(f"{flags}0", lab.script("print('ours')", "there/train.py"), "--host=1", env=env)
    assert [host.finish().out for host in (first, second)] == ["[rank0]: ours\n", "[rank1]: ours\n"]


def test_with_no_id_an_executable_goes_by_its_arguments_too(lab):
    job = Job(lab, "--nnodes 2 --no-python")

    def start(is_host, word):
        return lab.tpurun(f"{job.flags} --rdzv-conf is_host={is_host}", "echo", word, env=job.env)

    first = start(1, "ours")
    start(0, "theirs").refused("another program", code=1)
    assert [host.finish().out for host in (start(0, "ours"), first)] == ["[rank1]: ours\n", "[rank0]: ours\n"]


@pytest.mark.parametrize("flags", ["--rdzv-backend static", "--rdzv-backend c10d --rdzv-id mixed"])
def test_different_scripts_make_one_job_with_static_ranks_or_an_id(lab, flags):
    flags += f" --nnodes 2 --rdzv-endpoint 127.0.0.1:{free_port()} --node-rank"
    hosts = [lab.tpurun(f"{flags} {rank}", lab.script(f"print({rank})", f"{rank}.py")) for rank in range(2)]
    assert [host.finish().out for host in hosts] == ["[rank0]: 0\n", "[rank1]: 1\n"]


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_only_a_job_with_an_id_has_spares(lab, backend):
    unnamed, named = Job(lab, "--nnodes 2", backend), Job(lab, "--nnodes 2 --rdzv-id x", backend)
    hosts = [job.host() for job in (unnamed, named) for _ in range(2)]
    for host in hosts:
        host.workers(1)
    assert "a job already runs here on all of its 2 hosts" in unnamed.host("--node-rank 1").finish(1).err
    spare = named.host("--node-rank 1")
    spare.expect("waiting for a place in the job")
    lab.release()
    assert all(host.finish().out.count("started") == 1 for host in hosts)
    assert spare.finish().err.endswith("the job succeeded with no need of this host\n")


def test_a_host_with_no_id_that_never_ran_does_not_report_success(lab):
    job = Job(lab, "--nnodes 2:3", conf=f"{BRISK},last_call_timeout=0")
    hosts = [job.host(), job.host()]
    lab.tell(hosts[1].workers(1)[0], "sys.exit()")
    hosts[1].expect("waiting for the workers on .* to finish")
    late = job.host()
    late.expect("waiting for")
    lab.release()
    assert hosts[0].finish() and "nothing ran here" in late.finish(1).err and late.out == ""
