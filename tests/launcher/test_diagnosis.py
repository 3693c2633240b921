"""A job of several hosts that fails gets one diagnosis, although no host can read another's files."""

import re

import pytest

from .harness import HERE, TOKEN, free_port

FAULTY = HERE / "workers" / "faulty.py"


def run_hosts(lab, sizes, *program, code, table=()):
    """What every host says from the verdict on. It may differ only in the place of the host's own records,
    and in leaving out a table that the host's workers have shown."""
    flags, hosts = f"--nnodes {len(sizes)} --master-port {free_port()} --shutdown-timeout 1", []
    for index, size in enumerate(sizes):
        (folder := lab.folder / f"host{index}").mkdir()
        env = {"TPU_DIST_TOKEN": TOKEN, "TMPDIR": folder, "MEGASCALE_SLICE_ID": index}
        hosts.append(lab.tpurun(f"{flags} --node-rank {index} --nproc-per-node {size}", *program, env=env))
    endings = [host.finish(code).err.split("tpurun: the job failed: ") for host in hosts]
    assert all(len(parts) == 2 for parts in endings), hosts
    for host in hosts:
        rows = re.findall(r"ranks? [-,\d]+  .*", re.sub(r"\[rank\d+\]: ", "", host.err))
        assert len(rows) == len(set(rows)) and all(re.search(row, host.err) for row in table), host
    varying = "|".join(["flight records are .*", r" \(see above\)", *(f"\n +{row}" for row in table)])
    [diagnosis] = {re.sub(varying, "", ending) for _, ending in endings}
    assert not list(lab.folder.glob("host*/tpurun_report_*"))
    return diagnosis


@pytest.mark.parametrize(
    ("fault", "code", "headline", "finding", "table"),
    [
        (
            "stalls",
            1,
            "is at fault: all_reduce #2 .* rank 2 never arrived",
            "rank 2 never made #2 all_reduce",
            [r"rank 2  last called .*"],
        ),
        (
            "differs",
            1,
            "is at fault: all_reduce #2 .* does not match",
            "diverged at call #2 ",
            [r"ranks 0, ?1  all_reduce sum f32\[4\].*", r"rank 2 +all_reduce sum f32\[5\].*"],
        ),
        ("dies", 137, "was killed by SIGKILL", "records of 2 of 3 ranks\n  No record from rank 2:", []),
    ],
)
def test_every_host_names_the_rank_at_fault(lab, fault, code, headline, finding, table):
    diagnosis = run_hosts(lab, [2, 1], FAULTY, fault, code=code, table=table)
    assert re.match(rf"rank 2 on \S+ {headline}", diagnosis) and re.search(finding, diagnosis), diagnosis
    assert diagnosis.count("Traceback") <= 1 and " s later: " not in diagnosis, diagnosis


RECORDER = """
    import json, os, pathlib, sys, time
    rank, folder = int(os.environ["RANK"]), pathlib.Path(os.environ["TPU_DIST_FLIGHT_DIR"])
    folder.mkdir(exist_ok=True)
    header = {"format": 1, "rank": rank, "world_size": 4, "calls": 2048, "groups": {"g": [0, 1, 2, 3]}}
    header |= {"failure": "rank 3 is lost", "at_fault": [3]} if rank < 3 else {"failure": None}
    call = {"group_id": "g", "group": "g", "call": "é" * 400, "digest": "", "site": "", "route": "host"}
    calls = [{**call, "number": 5000 - (rank == 3) - age, "started_us": 0} for age in range(2048)]
    (folder / f"rank-{rank}.json").write_text("\\n".join(map(json.dumps, [header, *calls])))
    pathlib.Path(f"ready-{rank}").touch()
    while len(list(pathlib.Path().glob("ready-*"))) < 4:
        time.sleep(0.01)
    # As if its host's clock were ahead.
    time.sleep(0.3 * (rank == 3))
    print(sys.argv[1], file=sys.stderr)
    sys.exit(10 + rank if rank in (0, 3) else 0)
"""


def test_a_cause_that_seems_later_comes_first_and_long_records_are_cut(lab):
    diagnosis = run_hosts(lab, [2, 2], lab.script(RECORDER), "rank 3 is lost", code=13)
    assert re.match(r"rank 3 on \S+ exited with code 13\n  first failure: rank 3 ", diagnosis), diagnosis
    assert "a collective failed on 1 other worker" in diagnosis
    assert "rank 3 never made #5000" in diagnosis and "cut short" not in diagnosis, diagnosis


def test_an_error_that_the_program_survived_is_not_the_cause(lab):
    diagnosis = run_hosts(lab, [2, 2], lab.script(RECORDER), "the loss is NaN", code=10)
    assert re.match(r"rank 0 on \S+ exited with code 10\n", diagnosis), diagnosis
