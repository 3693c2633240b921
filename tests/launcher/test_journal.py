"""The event log, the share of time spent training, and the metrics."""

import contextlib
import http.client
import os
import re
import socket
from pathlib import Path

import pytest

from .harness import PUPPET, SPEAKER, events, free_port, listening, until
from .test_rendezvous import Job


def scrape(port, path="/metrics"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metrics(port):
    lines = [line.rsplit(" ", 1) for line in scrape(port)[1].splitlines() if not line.startswith("#")]
    return {name.removeprefix("tpurun_"): float(value) for name, value in lines}


def late(rank, cost):
    ranks = [{"rank": rank, "slow": 'ho"st\n', "cost": cost}]
    return f"send(stragglers={ {'ranks': ranks, 'text': f'rank {rank} is late'} })"


def test_the_log_and_the_summary_follow_a_job_through_a_restart(lab):
    job = lab.tpurun("--max-restarts 1 --log-dir logs", SPEAKER, "wait")
    train = "time.sleep(0.5); step(); time.sleep(0.5); step(); "
    lab.tell(job.workers(1)[0], train + "raise KeyError('größe')")
    lab.tell(job.workers(2)[1], train + "sys.exit()")
    start, failure, restart, again, end = logged = events(job.finish())
    assert [event["event"] for event in logged] == ["start", "failure", "restart", "start", "end"]
    assert {event["format"] for event in logged} == {1} and start["time"] < end["time"]
    assert (failure["rank"], failure["code"], failure["message"]) == (0, 1, "KeyError: 'größe'")
    assert (restart["is_spent"], again["attempt"], again["restarts"], end["code"]) == (True, 1, 1, 0)
    assert 0.5 < end["training_seconds"] < end["seconds"] - 0.9
    assert f"training took {end['training_share']:.0%} of the time" in job.err


def test_a_plain_run_stays_quiet(lab):
    job = lab.tpurun("", SPEAKER, "wait")
    lab.tell(job.workers(1)[0], "step(); step(); sys.exit()")
    assert job.finish().err == ""


def test_a_costly_straggler_is_said_once_on_every_host(lab):
    job, port = Job(lab, "--nnodes 2 --log-dir logs", program=SPEAKER), free_port()
    hosts = [job.host(), job.host(f"--metrics-port {port}")]
    [worker], _ = hosts[0].workers(1), hosts[1].workers(1)
    for rank, cost in (0, 0.05), (1, 0.2), (1, 0.3):
        lab.tell(worker, late(rank, cost))
        name = rf'straggler_cost_ratio{{rank="{rank}",slow="ho\"st\n"}}'
        until(lambda name=name, cost=cost: metrics(port).get(name) == cost, lambda: scrape(port))
    lab.release()
    for host in hosts:
        assert re.findall(r"tpurun: (.*) is late", host.finish().err) == ["rank 1"]
        assert [event["ranks"][0]["cost"] for event in events(host, "stragglers")] == [0.05, 0.2]


def test_metrics_are_served_on_loopback_whatever_other_clients_do(lab):
    flags = '--metrics-port 0 --max-restarts 1 --rdzv-id a"b\\c'
    job = lab.tpurun(flags, SPEAKER, "wait")
    port = int(job.expect(r"metrics are at http://127.0.0.1:(\d+)/metrics")[0])
    assert listening(port) == ["0100007F"] and scrape(port, "/other")[0] == 404
    lab.tell(job.workers(1)[0], "sys.exit(3)")
    lab.tell(job.workers(2)[1], "state['is_training'] = True")
    with contextlib.ExitStack() as clients:
        idle = [clients.enter_context(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(50)]
        idle[-1].sendall(b"GET /" + b"x" * 20_000)
        seen = until(lambda: (now := metrics(port))["training_ratio"] > 0 and now, lambda: scrape(port))
    wanted = {"starts_total": 2, "restarts_total": 1, "failures_total": 1, r'info{run_id="a\"b\\c"}': 1}
    assert {name: seen[name] for name in wanted} == wanted


def test_a_busy_metrics_port_is_refused_before_anything_starts(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        lab.tpurun(f"--metrics-port {port} --log-dir logs").refused(f"cannot listen on 127.0.0.1:{port}")


@pytest.mark.parametrize(
    "fault", [os.mkfifo, lambda path: os.symlink("/dev/full", path)], ids=["stalled", "full"]
)
def test_a_bad_disk_loses_events_and_not_the_job(lab, fault):
    job = lab.tpurun("--max-restarts 1 --log-dir logs", PUPPET, "wait")
    [worker] = job.workers(1)
    log = Path(job.expect("logs are in (.*)")[0], "events.jsonl")
    until(log.exists, lambda: "the first event")
    log.unlink()
    fault(log)
    lab.tell(worker, "sys.exit(3)")
    job.workers(2)
    lab.release()
    assert job.finish().err.count("events are missing from") == 1
