"""Rendezvous through a real etcd."""

import base64
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from .etcd import Etcd
from .harness import BRISK, PUPPET, TOKEN, alive, all_gone, column, free_port, require, until


def host(lab, endpoint, flags="--nnodes 2", conf="ttl=6", program=(PUPPET, "wait"), **env):
    flags += f" --rdzv-backend etcd --rdzv-endpoint {endpoint}"
    flags += f" --rdzv-conf {BRISK},{conf} --shutdown-timeout 1"
    return lab.tpurun(flags, *program, env={"TPU_DIST_TOKEN": TOKEN, **env})


def first_workers(hosts):
    return [each.workers(1)[0] for each in hosts]


def assert_undisturbed(lab, hosts, lease_seconds):
    """The job outlasts the lease that it held before the disturbance, on its first workers."""
    time.sleep(lease_seconds)
    lab.release()
    assert all(each.finish().out.count("started") == 1 for each in hosts)


def test_jobs_share_an_etcd_and_a_name_can_be_used_again(lab):
    etcd = Etcd(lab).ready()
    for _ in range(2):
        jobs = [
            [host(lab, etcd.endpoint, f"--nnodes 2 --rdzv-id {name}", program=[PUPPET]) for _ in "ab"]
            for name in "xy"
        ]
        workers = [first_workers(each.finish() for each in job) for job in jobs]
        assert [column(job, "RANK") for job in workers] == [["0", "1"]] * 2
        assert [len(set(column(job, "TPU_DIST_JOB_SECRET"))) for job in workers] == [1, 1]


def test_a_change_of_etcds_leader_goes_unnoticed(lab):
    peers = {name: free_port() for name in "abc"}
    cluster = [Etcd(lab, name=name, peers=peers) for name in peers]
    leader = until(lambda: [etcd for etcd in cluster if etcd.ready().is_leader()], lambda: "a leader")[0]
    endpoints = ",".join(etcd.endpoint for etcd in sorted(cluster, key=lambda etcd: etcd is not leader))
    hosts = [host(lab, endpoints) for _ in range(2)]
    first_workers(hosts)
    leader.process.kill()
    assert_undisturbed(lab, hosts, 6)


def test_a_long_outage_stops_the_workers_until_etcd_is_back(lab):
    etcd = Etcd(lab).ready()
    hosts = [host(lab, etcd.endpoint, "--nnodes 2 --max-restarts 1", "ttl=2") for _ in range(2)]
    workers = first_workers(hosts)
    etcd.process.kill()
    all_gone([worker["pid"] for worker in workers])
    hosts[0].expect("waiting for etcd at")
    etcd.start()
    assert column([each.workers(2)[1] for each in hosts], "TORCHELASTIC_RESTART_COUNT") == ["1", "1"]
    etcd.process.kill()
    assert all("lost the coordinator" in each.finish(1).err.splitlines()[-1] for each in hosts)


@pytest.mark.parametrize("how", ["SIGTERM", "crash"])
def test_any_host_can_take_over_and_the_count_is_kept(lab, how):
    etcd = Etcd(lab).ready()
    hosts = [host(lab, etcd.endpoint, "--nnodes 2:3 --max-restarts 2", "ttl=3") for _ in range(3)]
    lab.tell(first_workers(hosts)[1], "sys.exit(1)")
    workers = [each.workers(2)[1] for each in hosts]
    # With no other order given, the coordinator's host comes first.
    coordinator = column(workers, "pid")[0]
    [(gone, worker)] = [pair for pair in zip(hosts, workers, strict=True) if pair[1]["pid"] == coordinator]
    gone.popen.terminate() if how == "SIGTERM" else os.kill(worker["ppid"], signal.SIGKILL)
    hosts.remove(gone)
    third = [each.workers(3)[2] for each in hosts]
    assert not alive(coordinator)
    assert column(third, "WORLD_SIZE") == ["2", "2"]
    if how == "SIGTERM":
        # An announced stop is free, so one restart is left.
        assert column(third, "TORCHELASTIC_RESTART_COUNT") == ["1", "1"]
        lab.tell(third[0], "sys.exit(1)")
        third = [each.workers(4)[3] for each in hosts]
    assert column(third, "TORCHELASTIC_RESTART_COUNT") == ["2", "2"]
    lab.tell(third[0], "sys.exit(9)")
    assert all("used its 2 restarts" in each.finish(9).err for each in hosts)


def test_a_password_is_checked_and_outlasts_a_restart_of_etcd(lab):
    etcd = Etcd(lab, "--bcrypt-cost", 4).ready()
    etcd.call("auth/user/add", name="root", password="open sesame")
    etcd.call("auth/role/add", name="root")
    etcd.call("auth/user/grant", user="root", role="root")
    etcd.call("auth/enable")
    host(lab, etcd.endpoint).refused("cannot use etcd", code=1)
    host(lab, etcd.endpoint, conf="user=root", TPU_DIST_ETCD_PASSWORD="no").refused(
        "authentication failed", code=1
    )
    lab.script("open sesame\n", "password")
    hosts = [
        host(lab, etcd.endpoint, conf="ttl=6,user=root,password_file=password"),
        host(lab, etcd.endpoint, conf="ttl=6,user=root", TPU_DIST_ETCD_PASSWORD="open sesame"),
    ]
    assert column(first_workers(hosts), "TPU_DIST_ETCD_PASSWORD") == [None, None]
    etcd.restart()
    assert_undisturbed(lab, hosts, 6)


def test_tls_checks_both_sides(lab):
    def certify(name, *flags):
        key = [
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:prime256v1",
            "-nodes",
            "-keyout",
            f"{name}.key",
        ]
        command = [
            require("openssl"),
            "req",
            "-x509",
            *key,
            "-subj",
            f"/CN={name}",
            "-out",
            f"{name}.pem",
            *flags,
        ]
        subprocess.run(command, cwd=lab.folder, check=True, capture_output=True, timeout=60)

    certify("ca"), certify("other")
    leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
    for name in "server", "client":
        certify(name, "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    tls = ["--cert-file", "server.pem", "--key-file", "server.key", "--trusted-ca-file", "ca.pem"]
    endpoint = Etcd(lab, *tls, "--client-cert-auth", scheme="https").ready().endpoint

    identity = "cert=client.pem,key=client.key"
    host(lab, endpoint, conf=f"cacert=other.pem,{identity}").refused("cannot use etcd", "certificate", code=1)
    host(lab, endpoint, conf="cacert=ca.pem,join_timeout=1").refused("etcd at", code=1)
    host(lab, endpoint, conf="join_timeout=1").refused("etcd at", code=1)
    hosts = [
        host(lab, endpoint, conf=f"protocol=https,cacert=ca.pem,{identity}", program=[PUPPET]) for _ in "ab"
    ]
    assert column(first_workers(each.finish() for each in hosts), "RANK") == ["0", "1"]


def test_a_job_that_was_stopped_everywhere_starts_again_without_a_wait(lab):
    flags = (
        f"--nnodes 2 --rdzv-backend etcd --rdzv-endpoint {Etcd(lab).ready().endpoint} --shutdown-timeout 600"
    )
    coordinator = lab.tpurun(flags, PUPPET, "wait")
    coordinator.expect("waiting for 1 more host")
    slow = lab.tpurun(flags, PUPPET, "wait")
    lab.tell(slow.workers(1)[0], "import signal; signal.signal(15, lambda *_: None); print('deaf')")
    slow.expect("deaf")
    [worker] = coordinator.workers(1)
    for each in coordinator, slow:
        each.popen.terminate()
    all_gone([worker["pid"]])
    time.sleep(0.5)
    lab.release()
    for each in coordinator, slow:
        each.finish(143)
    # A host that might still run workers would be waited for throughout its grace period.
    for each in [lab.tpurun(flags) for _ in range(2)]:
        each.finish()


@pytest.mark.parametrize("nnodes", [1, 2])
def test_jobs_with_no_id_share_an_etcd_and_never_mix(lab, nnodes):
    endpoint = Etcd(lab).ready().endpoint
    other = lab.script(Path(PUPPET).read_text(), "other.py")
    programs = [(PUPPET, "wait"), (other, "wait"), (PUPPET, "wait", "--lr=2")]
    jobs = list(
        zip(
            *(
                [host(lab, endpoint, f"--nnodes {nnodes}", program=each) for each in programs]
                for _ in range(nnodes)
            ),
            strict=True,
        )
    )
    secrets = [set(column(first_workers(job), "TPU_DIST_JOB_SECRET")) for job in jobs]
    assert [len(job) for job in secrets] == [1, 1, 1] and len(set().union(*secrets)) == 3
    again = host(lab, endpoint, f"--nnodes {nnodes}")
    if nnodes == 1:
        again.workers(1)
    else:
        assert "a job already runs here" in again.finish(1).err
    lab.release()
    assert all(each.finish().out.count("started") == 1 for job in jobs for each in job)


def test_a_restart_that_etcd_will_not_record_says_why_and_resumes_or_gives_up(lab):
    etcd = Etcd(lab).ready()
    alarm = {"memberID": etcd.call("maintenance/status")["header"]["member_id"], "alarm": "NOSPACE"}
    patient, brief = (
        [
            host(
                lab,
                etcd.endpoint,
                f"--nnodes 2 --max-restarts 1 --rdzv-id {wait}",
                f"ttl=6,join_timeout={wait}",
            )
            for _ in "ab"
        ]
        for wait in (600, 5)
    )
    workers = [first_workers(job)[0] for job in (patient, brief)]
    etcd.call("maintenance/alarm", action="ACTIVATE", **alarm)
    for worker in workers:
        lab.tell(worker, "sys.exit(3)")
    awaited = r"waiting for etcd to record the job's next attempt \(.*space exceeded\)"
    assert all(each.expect(awaited) for each in patient)
    assert all(each.finish(1).expect(rf"gave up after 5 s \(join_timeout\) of {awaited}") for each in brief)
    etcd.call("maintenance/alarm", action="DEACTIVATE", **alarm)
    assert column([each.workers(2)[1] for each in patient], "TORCHELASTIC_RESTART_COUNT") == ["1", "1"]


def test_the_ledger_of_a_job_whose_hosts_are_lost_expires(lab):
    etcd = Etcd(lab).ready()
    [worker] = host(lab, etcd.endpoint, "--nnodes 1 --rdzv-id lost").workers(1)
    os.kill(worker["ppid"], signal.SIGKILL)
    [ledger] = etcd.call("kv/range", key=base64.b64encode(b"/tpurun/lost/ledger").decode())["kvs"]
    assert 3600 < int(etcd.call("lease/timetolive", ID=ledger["lease"])["TTL"]) < 7200


@pytest.mark.parametrize(
    ("endpoint", "conf", "allowed"),
    [
        ("10.1.2.3", "", False),
        ("http://etcd", "", False),
        ("127.0.0.1,etcd", "", False),
        ("10.1.2.3", ",protocol=http", True),
        ("10.1.2.3", ",protocol=https", True),
        ("https://etcd", "", True),
        ("localhost,[::1]", "", True),
    ],
)
def test_a_login_leaves_the_machine_unencrypted_only_if_the_user_says_so(lab, endpoint, conf, allowed):
    job = host(lab, endpoint, "--nnodes 2 --dry-run", f"user=root{conf}", TPU_DIST_ETCD_PASSWORD="secret")
    job.finish() if allowed else job.refused("unencrypted", "protocol=https", "protocol=http ")
