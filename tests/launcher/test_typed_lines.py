"""Command lines as job scripts leave them: repeated flags, empty variables, stray spaces and line ends."""

import re
import shlex
import sys

import pytest

from .harness import PUPPET, TOKEN, TPURUN, free_port

WORKER = """
    import os, sys
    with open("rank" + os.environ["RANK"], "w") as file:
        print(os.environ["WORLD_SIZE"], *sys.argv[1:], file=file)
"""
C10D = "--nproc_per_node=2 --rdzv_backend=c10d --rdzv_endpoint=localhost"
LINES = [
    "--nnodes 1 --node_rank 0 --nproc_per_node 2 --role node-a: --tee 3 --max_restarts 0 w.py x",
    C10D + ":0 --local-ranks-filter 0 --role rank -t3 -m w x",
    "--nproc_per_node=2 --local-ranks-filter '' --tee 3 w.py x",
    C10D + ":{port} --rdzv_id= w.py x",
    "--nproc_per_node=2 --rdzv_endpoint= --master_addr=127.0.0.1 --master_port={port} w.py x",
    "--nproc_per_node=1 --standalone --nproc-per-node=2 --standalone w.py x",
    "--nproc_per_node ' 2' --nnodes ' 1' --master_port '{port} ' w.py x",
    "--standalone --nnodes=1 --node_rank=0 --master_port={port} --nproc_per_node=2 w.py x",
    C10D + ":{port} --nnodes=1:1 --rdzv_conf=timeout=900,read_timeout=900,join_timeout=900,is_host=1 w.py x",
    "--nproc_per_node=2 -r 0:1,1:2 --log_dir logs/new --monitor_interval 5 w.py x",
    "--nproc_per_node=2 -- w.py x",
    "--nproc_per_node=2 --no_python {python} -u w.py x",
    "--nproc_per_node=2 --master_port=0 w.py x",
    "PET_NNODES=1 PET_NPROC_PER_NODE=2 PET_NODE_RANK=0 PET_MASTER_ADDR=localhost PET_MASTER_PORT={port} "
    "RANK=0 WORLD_SIZE=1 w.py x",
]


@pytest.mark.parametrize("line", LINES)
def test_a_typed_line_runs_two_workers(lab, line):
    words = shlex.split(line.format(port=free_port(), python=shlex.quote(sys.executable)))
    variables = dict(word.split("=", 1) for word in words if word[:1].isupper())
    lab.script(WORKER, "w.py")
    lab.spawn(TPURUN, *words[len(variables) :], env=variables).finish()
    assert {path.name: path.read_text() for path in lab.folder.glob("rank*")} == {
        "rank0": "2 x\n",
        "rank1": "2 x\n",
    }


def plan(lab, *words, **env):
    job = lab.spawn(TPURUN, "--dry-run", *words, PUPPET, env={"TPU_DIST_TOKEN": TOKEN, **env}).finish()
    return re.sub(r"RUN_ID=[-0-9a-f]{36}", "", job.out + job.err)


def variable(flag):
    return "PET_" + flag.removeprefix("--").replace("-", "_").upper()


def test_every_flag_and_variable_may_be_empty(lab):
    flags = re.findall(r"^ +(?:-\w, )?(--[\w-]+) <", lab.spawn(TPURUN, "--help").finish().out, re.MULTILINE)
    assert len(flags) > 25
    usual = plan(lab)
    assert plan(lab, *(f"{flag}=" for flag in flags)) == usual
    assert plan(lab, *(word for flag in flags for word in (flag, ""))) == usual
    assert plan(lab, **{variable(flag): " \r\n" for flag in [*flags, "--standalone"]}) == usual
    assert plan(lab, "--max-restarts=3", "--max_restarts=", "--nnodes=", PET_NNODES=2) == usual


def test_white_space_around_a_value_is_ignored(lab):
    values = {
        "--virtual": "v5e:2x2",
        "--slices": 2,
        "--nnodes": "2:2",
        "--nproc-per-node": 4,
        "--node-rank": 1,
        "--master-addr": "a",
        "--master-port": 1234,
        "--rdzv-backend": "static",
        "--rdzv-id": "job",
        "--rdzv-conf": "join_timeout=5",
        "--max-restarts": 3,
        "--max-lost-workers": 1,
        "--shutdown-timeout": 7,
        "--hang-timeout": 90,
        "--no-restart-on": "2,78",
        "--metrics-port": 9090,
        "--metrics-address": "::1",
        "--monitor-interval": 0.5,
        "--start-method": "spawn",
        "--redirects": 1,
        "--tee": 2,
        "--local-ranks-filter": 0,
    }
    env = lab.fake_virtual_slice()
    clean = plan(lab, *(f"{flag}={value}" for flag, value in values.items()), **env)
    assert "MASTER_PORT=1234\n" in clean and "3 restarts; grace 7 s" in clean
    assert (
        plan(lab, *(word for flag, value in values.items() for word in (flag, f" {value}\r")), **env) == clean
    )
    assert plan(lab, **{variable(flag): f"\t{value} \r\n" for flag, value in values.items()}, **env) == clean


def test_a_switch_in_a_variable_may_be_padded_or_off(lab):
    assert plan(lab, PET_MODULE=" 1\r\n") == plan(lab, "-m") != plan(lab, PET_MODULE="0\n") == plan(lab)


@pytest.mark.parametrize(
    "name", ["PET_MAX_RESTARTS", "PET_MASTER_PORT", "PET_NNODES", "PET_STANDALONE", "PET_NUMA_BINDING"]
)
def test_a_bad_variable_is_named_unless_a_flag_takes_its_place(lab, name):
    lab.tpurun("", env={name: "many"}).refused(name, "many")
    flags = "--dry-run --max-restarts 1 --master-port 1 --nnodes 1 --standalone --numa-binding node"
    lab.tpurun(flags, env={name: "many"}).finish()
