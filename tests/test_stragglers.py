"""Who is late, and where the time went: `report`, `status`, `stats`, profiles and traces."""

import ctypes
import itertools
import json
import re
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
import tpu_dist
from forked import Job
from pool import BIN, ROOT, run_job
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEP = 0.12


def tool(*words):
    done = subprocess.run([BIN / "tpu-dist", *map(str, words)], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "--json" in words else done.stdout


def late(found):
    return [(straggler["rank"], straggler["slow"]) for straggler in found["stragglers"]]


def train(device, wrapper, slow_rank, pause=2):
    def main(job, rank):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(device)
        if wrapper == "DDP":
            model = DistributedDataParallel(model)
        else:
            for module in (*model, model):
                fully_shard(module, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, device))
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.full((2, 8), rank + 1.0).to(device)
        for step in range(50):
            time.sleep(STEP * (1.3 if rank == slow_rank else 1) + pause * ((rank, step) == (0, 30)))
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        tpu_dist.save_flight_record()

    with Job(main, [0, 0, 1, 1]) as job:
        job.results()
        asked = [("report", job.folder / "flight"), ("status", "--pid", job.pids[3])]
        return [tool(*words, *form) for words in asked for form in ((), ("--json",))]


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_rank_that_is_30_percent_slower_is_named_within_50_steps_beside_a_pause(forkers, device, wrapper):
    report, data, status, live = forkers[device].run(train, device, wrapper, 2)
    assert (data["format"], live["format"], data["longest_pause"]["rank"]) == (1, 1, 0)
    for text, found in ((report, data), (status, live["jobs"][0])):
        assert late(found) == [(2, "host")], text
        assert re.search(r"rank 2 is steadily late: its host is slow, which has cost \d+%", text)
        # FSDP2's own work takes a share of the step too.
        assert 0.08 <= found["stragglers"][0]["cost"] < 0.35, text
    assert "Slowest" not in report and "Longest pause: rank 0" in report


@pytest.mark.parametrize(
    "run", [0, *(pytest.param(run, marks=pytest.mark.long) for run in range(1, 10))], ids=str
)
def test_a_healthy_job_names_nobody(forkers, run):
    device, wrapper = ["tpu", "cpu"][run % 3 == 2], ["DDP", "FSDP2"][run % 2]
    report, data, status, live = forkers[device].run(train, device, wrapper, None, 2 * (run % 4 == 0))
    assert late(data) == late(live["jobs"][0]) == [], report
    assert "No rank is steadily late." in report and "No rank is steadily late." in status


LATE_JOB = """
import time, torch, torch.distributed as dist
dist.init_process_group("tpu_dist")
for step in range(50):
    time.sleep(0.13 if dist.get_rank() == 1 else 0.1)
    time.sleep(2 * ((dist.get_rank(), step) == (0, 5)))
    dist.all_reduce(torch.ones(1))
"""


def test_tpurun_names_it_once_by_itself(tmp_path):
    (tmp_path / "job.py").write_text(LATE_JOB)
    code, output = run_job("--nproc-per-node", 2, "--log-dir", tmp_path, tmp_path / "job.py")
    assert code == 0 and re.findall(r"tpurun: .*(rank \d) is steadily late", output) == ["rank 1"], output
    (log,) = tmp_path.glob("*/events.jsonl")
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert [event["ranks"][0]["rank"] for event in events if event["event"] == "stragglers"][:1] == [1]


def reading(way):
    reads = {
        "tolist": lambda x: x.tolist(),
        "to": lambda x: x.to("cpu"),
        "copy_": torch.ones(2).copy_,
        "synchronize": lambda _: torch.accelerator.synchronize(),
    }

    def main(job, rank):
        for _ in range(24):
            time.sleep(0.04 + 0.04 * rank)
            dist.all_reduce(x := torch.ones(2).to("tpu"))
            reads[way](x)
        tpu_dist.save_flight_record()

    with Job(main, [0, 0]) as job:
        job.results()
        return tool("report", job.folder / "flight", "--json")


@pytest.mark.parametrize("way", ["tolist", "to", "copy_", "synchronize"])
def test_any_way_to_wait_for_the_device_shows_the_cost(forkers, way):
    (straggler,) = forkers["tpu"].run(reading, way)["stragglers"]
    assert (straggler["rank"], straggler["cost"]) == (1, pytest.approx(0.45, abs=0.15))


def heavy_on_rank_1(rank, size=1536):
    a = torch.ones((size if rank == 1 else 8,) * 2).to("tpu")
    return lambda: (a @ a).sum()


def slow_device():
    def main(job, rank):
        work, start = heavy_on_rank_1(rank), time.monotonic()
        for _ in range(50):
            dist.all_reduce(x := work())
            x.item()
        tpu_dist.save_flight_record()
        return tpu_dist.stats()["device_seconds"] / (time.monotonic() - start)

    with Job(main, [0, 0]) as job:
        shares, path = job.results(), job.folder / "trace.json"
        found = tool("report", job.folder / "flight", "--json", "--trace", path)
        return shares, found, json.loads(path.read_text())


def test_a_slow_device_is_told_from_a_slow_host_and_shows_in_the_stats_and_the_trace(forkers):
    (waiting, working), found, trace = forkers["tpu"].run(slow_device)
    assert late(found) == [(1, "device")]
    assert working < waiting / 2 and 0.3 < waiting < 1.1
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    on_device = [
        [span["dur"] for span in spans if (span["pid"], span["cat"]) == (pid, "device")] for pid in (1, 2)
    ]
    assert sorted(on_device[0])[len(on_device[0]) // 2] > 2 * sorted(on_device[1])[len(on_device[1]) // 2]


def pipeline():
    def main(job, rank):
        for _ in range(40):
            if rank == 1:
                dist.recv(torch.ones(1), 0)
            time.sleep(0.02 + 0.04 * rank)
            dist.send(torch.ones(1), 1 - rank)
            if rank == 0:
                dist.recv(torch.ones(1), 1)
        tpu_dist.save_flight_record()
        return tpu_dist.stats()["message_seconds"]

    with Job(main, [0, 0]) as job:
        return job.results(), tool("report", job.folder / "flight", "--json")


def test_a_pipelines_stages_are_not_compared(forkers):
    waits, found = forkers["cpu"].run(pipeline)
    assert waits[0] > 40 * 0.06 * 0.9 and late(found) == []


def ring():
    def main(job, rank):
        for _ in range(30):
            time.sleep(0.04 + 0.04 * (rank == 0))
            sending = dist.isend(torch.ones(1), (rank + 1) % 4)
            dist.recv(torch.ones(1), (rank - 1) % 4)
            sending.wait()
        tpu_dist.save_flight_record()

    with Job(main, [0] * 4) as job:
        job.results()
        return tool("report", job.folder / "flight", "--json")


def test_the_first_rank_of_a_ring_is_compared_with_the_rest(forkers):
    assert late(forkers["cpu"].run(ring)) == [(0, "host")]


def timed():
    group, x = dist.new_group(), torch.ones(1)
    dist.all_reduce(x, group=group)
    before = tpu_dist.stats()["host_seconds"]
    time.sleep(dist.get_rank() == 3)
    for work in [dist.all_reduce(x, group=group, async_op=True) for _ in range(20)]:
        work.wait()
    return tpu_dist.stats()["host_seconds"] - before


def test_stats_count_a_wait_once_however_many_calls_it_held_up(ranks):
    *waited, late_one = ranks.run(timed)
    assert all(late_one + 0.5 < seconds < 5 for seconds in waited), (waited, late_one)


def profiled():
    work = heavy_on_rank_1(dist.get_rank(), 2048)
    dist.all_reduce(x := work())
    x.item()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        # Nothing waits for it, so the profile ends before the device does.
        dist.all_reduce(work())
    spans = {event.name: event.time_range for event in profile.events()}
    ready, finished = (spans[f"device: until the {end} of tpu_dist:all_reduce"] for end in ("start", "end"))
    return ready.elapsed_us(), finished.end - ready.end


def test_a_profile_shows_the_time_on_the_device(ranks):
    (before, waited), (computed, own), *_ = ranks.run(profiled)
    assert computed > 30_000 and waited > 30_000 and before < waited and own < computed


def test_records_of_the_first_release_give_json_and_a_trace_of_every_call(tmp_path):
    records, path = ROOT / "tests/data/flight-format-1", tmp_path / "trace.json"
    found = tool("report", records, "--trace", path, "--json")
    assert (found["format"], found["stragglers"]) == (1, [])
    events = json.loads(path.read_text())["traceEvents"]
    lines = [line for file in records.iterdir() for line in file.read_text().splitlines()[1:]]
    assert sorted(event["ts"] for event in events if event["ph"] == "X") == sorted(
        json.loads(line)["started_us"] for line in lines
    )
    assert {event["args"]["name"] for event in events if event["name"] == "process_name"} >= {"rank 0"}


def overlapping():
    def main(job, rank):
        group = dist.new_group(group_desc='a "b"\x1b')
        time.sleep(0.2 * rank)
        for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for _ in range(5)]:
            work.wait()
        tpu_dist.save_flight_record()

    with Job(main, [0, 0]) as job:
        job.results()
        tool("report", job.folder / "flight", "--trace", job.folder / "trace")
        return json.loads((job.folder / "trace").read_text())["traceEvents"]


def test_calls_that_overlap_get_tracks_of_their_own(forkers):
    spans = [event for event in forkers["cpu"].run(overlapping) if event["ph"] == "X"]
    spans.sort(key=lambda span: (span["pid"], span["tid"], span["ts"]))
    assert len(spans) == 10 and all(span["name"] == "all_reduce" for span in spans)
    for one, other in itertools.pairwise(spans):
        assert (one["pid"], one["tid"]) != (other["pid"], other["tid"]) or one["ts"] + one["dur"] <= other[
            "ts"
        ]


def stuck():
    def keeps_the_gil():
        ctypes.PyDLL(None).sleep(100)

    def main(job, rank):
        dist.barrier()
        job.post(f"ready-{rank}")
        if rank == 2:
            keeps_the_gil()
        dist.barrier()

    with Job(main, [0, 0, 1, 1]) as job:
        for rank in range(4):
            job.fetch(f"ready-{rank}")
        time.sleep(1.5)
        return [tool("status", "--pid", job.pids[0], "--stacks", *form) for form in ((), ("--json",))]


def test_status_groups_equal_stacks_and_has_that_of_a_rank_stuck_with_the_gil(forkers):
    text, found = forkers["cpu"].run(stuck)
    assert re.search(
        r"Stacks:\n  rank 2:\n.* in keeps_the_gil\n.*  ranks 0,1,3:\n.* in barrier", text, re.S
    ), text
    (job,) = found["jobs"]
    assert [stack["ranks"] for stack in job["stacks"]] == [[2], [0, 1, 3]]
    assert (job["held_up_by"], [row["rank"] for row in job["ranks"]]) == ([2], [0, 1, 2, 3])
