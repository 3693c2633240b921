"""torchrun's command lines work unchanged, and what cannot work is refused by name."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from .harness import PUPPET, TPURUN, by_rank, column, free_port

# Runs the real torchrun once per command line, paying for the import of torch only once.
TORCHRUN = """
import json, os, sys
from torch.distributed import run
for number, (arguments, variables) in enumerate(json.loads(sys.argv[1])):
    if (pid := os.fork()) == 0:
        os.dup2(os.open(f"torchrun-{number}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.environ.update(variables)
        try:
            run.main(arguments)
        finally:
            os._exit(sys.exception() is not None)
    assert os.waitpid(pid, 0)[1] == 0, arguments
"""


def command_lines():
    static = f"--nnodes=1 --node_rank=0 --master_addr=127.0.0.1 --master_port={free_port()}"
    c10d = (
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-id job7 --local-addr 127.0.0.1"
    )
    tricky = ["--nnodes", "9", "-m", "", "two words", "é", "--", "--help", "${local_rank}", "$$5", "$other"]
    return [
        (["puppet.py"], {}),
        (["--standalone", "--nproc-per-node", "3", "puppet.py", *tricky], {}),
        ([*static.split(), "--nproc_per_node=2", "--max_restarts=4", "puppet.py", "--", "x"], {}),
        ([*c10d.split(), "--role", "trainer", "--rdzv_conf", "join_timeout=60", "-m", "puppet", "-x"], {}),
        (["--nproc-per", "2", "--monitor-interval", ".05", "--no-python", sys.executable, "puppet.py"], {}),
        (["puppet"], {"PET_NPROC_PER_NODE": "2", "PET_MODULE": "1", "PET_ROLE": "r", "PET_NO_PYTHON": "0"}),
        (["--nproc-per-node=1", "--nproc-per-node=2", "--", "puppet.py"], {"PET_NPROC_PER_NODE": "5"}),
        (["--nproc-per-node=cpu", "puppet.py"], {"OMP_NUM_THREADS": "3", "RANK": "9", "MASTER_PORT": "1"}),
        (["--nproc-per-node=2", "--virtual-local-rank", "puppet.py"], {"CUDA_VISIBLE_DEVICES": "5,3"}),
        (["--signals-to-handle=SIGTERM", "--log-dir=/dev/null", "puppet.py"], {}),
    ]


def comparable(output, arguments):
    """Each worker's arguments and variables, less those that are random under both launchers, or ours."""
    workers = by_rank(json.loads(line) for line in re.findall(r"started (\{.*\})", output))
    assert workers
    for worker in workers:
        fixed = " ".join(arguments)
        random = ["pid", "ppid", "TPU_DIST_JOB_SECRET", "TPU_DIST_FLIGHT_DIR", "TPU_DIST_ATTEMPT_ID"]
        random += ["TPU_DIST_SUPERVISOR"]
        random += [] if "--master_port" in fixed else ["MASTER_PORT"]
        random += [] if "127.0.0.1" in fixed else ["MASTER_ADDR", "TORCHELASTIC_RUN_ID"]
        for name in random:
            worker.pop(name, None)
        worker["TORCHELASTIC_ERROR_FILE"] = worker["TORCHELASTIC_ERROR_FILE"].split("/")[-3:]
    return workers


def test_workers_see_what_they_see_under_torchrun(lab):
    shutil.copy(PUPPET, lab.folder)
    cases = command_lines()
    lab.spawn(sys.executable, "-c", TORCHRUN, json.dumps(cases)).finish()
    for number, (arguments, variables) in enumerate(cases):
        ours = lab.spawn(TPURUN, *arguments, env=variables).finish().out
        theirs = (lab.folder / f"torchrun-{number}").read_text()
        assert comparable(ours, arguments) == comparable(theirs, arguments), arguments


def test_every_flag_of_torchrun_is_known(lab):
    listing = "from torch.distributed.run import get_args_parser as p; print(*p()._option_string_actions)"
    flags = lab.spawn(sys.executable, "-c", listing).finish().out.split()
    assert len(flags) > 50
    for flag in flags:
        job = lab.spawn(TPURUN, "--dry-run", flag)
        job.popen.wait(30)
        assert "unexpected argument" not in job.err, flag
    assert "unexpected argument" in lab.tpurun("--no-such-flag").finish(2).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--logs-specs custom", "--logs-specs custom is not supported"),
        ("--event_log_handler console", "--event-log-handler console is not supported"),
        ("--run-path --start-method fork", "--start-method fork is not supported"),
        ("--rdzv-backend zookeeper", "use static, c10d or etcd"),
        ("--rdzv-backend c10d --rdzv-conf store_type=file", "store_type: only tcp"),
        ("--rdzv-conf join_timout=5", "join_timout: the static backend has no such option"),
        ("--rdzv-conf join_timeout=nan", "not a number of seconds"),
        ("--rdzv-backend etcd --rdzv-conf password=x", "use password_file"),
        ("--rdzv-backend etcd --rdzv-conf cacert=absent.pem", "cannot read absent.pem"),
        ("--nproc-per-node xpu", "--nproc-per-node xpu is not supported"),
        ("--nproc-per-node 0", "a number from 1"),
        ("--nproc-per-node 100000", "too many"),
        ("--nproc-per-node gpu", "no NVIDIA GPU"),
        ("--nproc-per-node tpu", "--virtual"),
        ("--nnodes 3:2", "MIN <= MAX"),
        ("--nnodes 2 --node-rank 2", "node rank 2 is outside"),
        ("--nnodes 2 --standalone", "--standalone runs on one host"),
        ("--nnodes 2 --rdzv-endpoint 127.0.0.1:0", "choose a port"),
        ("--rdzv-endpoint 127.0.0.1:http", "the port in"),
        ("--no-python -m", "cannot be used together"),
        ("--rdzv x", "could be any of --rdzv-backend"),
        ("--tee 4", "--tee"),
        ("--local-ranks-filter one", "--local-ranks-filter"),
        ("--signals-to-handle SIGKILL", "cannot be handled"),
        ("--shutdown-timeout -1", "--shutdown-timeout"),
        ("--log-dir /dev/zero", "cannot make a log folder in /dev/zero"),
        ("--token-file /dev/zero", "larger than"),
        ("--token-file /dev/null", "is empty"),
        ("--slices 2", "--slices needs --virtual"),
        ("--virtual v9:2x2", "such as v5e:2x2"),
        ("--virtual v5e:2x2 --nproc-per-node 3", "v5e:2x2 has 4 devices, but --nproc-per-node 3"),
        ("--virtual v5e:2x2 --nnodes 3", "3 hosts cannot share"),
        ("--virtual v5e:2x2 --slices 0", "--slices"),
        ("--virtual v5p:16x16x16", "too many"),
    ],
)
def test_a_bad_request_gets_one_message(lab, flags, words):
    lab.tpurun(flags).refused(words)


def test_a_missing_program_is_named_before_any_rendezvous(lab):
    lab.tpurun("--nnodes 2", "absent.py").refused("cannot find the script absent.py")
    lab.tpurun("--no-python", "absent").refused("cannot run absent")
    lab.tpurun("", env={"PYTHON_EXEC": "/absent/python"}).refused("PYTHON_EXEC=/absent/python")
    lab.spawn(TPURUN).refused("no script")


def test_run_path_runs_the_script_as_main(lab):
    script = lab.script("import sys; print(__name__, sys.argv)")
    assert lab.tpurun("--run-path", script, "-a").finish().out == f"[rank0]: __main__ {[script, '-a']}\n"


def test_arguments_need_not_be_text(lab):
    script = lab.script("import os, sys; print(os.fsencode(sys.argv[1]))")
    assert lab.tpurun("", script, os.fsdecode(b"\xff$")).finish().out == "[rank0]: b'\\xff$'\n"


def test_the_python_beside_tpurun_is_the_default(lab):
    (lab.folder / "tpurun").symlink_to(TPURUN)
    os.chmod(lab.script('#!/bin/sh\necho beside "$1"', "python"), 0o755)
    assert lab.spawn("./tpurun", PUPPET, env={"PYTHON_EXEC": None}).finish().out == "[rank0]: beside -u\n"


def test_completion_is_a_shell_script(lab):
    script = lab.spawn(TPURUN, "--print_completion", "bash").finish().out
    assert "--nproc-per-node" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True, timeout=30)


def test_a_virtual_slice_is_described_without_importing_anything(lab):
    stale = {"TPU_LIBRARY_PATH": "libtpu.so", "MEGASCALE_NUM_SLICES": "9", "TPU_SKIP_MDS_QUERY": None}
    env = lab.fake_virtual_slice() | stale
    workers = lab.tpurun("--virtual V5litepod-4", env=env).finish().workers(4)
    site = lab.folder / "site"
    expected = {
        "WORLD_SIZE": "4",
        "TPU_DIST_VIRTUAL": "v5e:2x2",
        "TPU_DIST_VIRTUAL_SLICES": "1",
        "TPU_LIBRARY_PATH": f"{site}/tpu_dist/libtpu_dist_virtual_slice.so",
        "TPU_DIST_VIRTUAL_ENGINE": f"{site}/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so",
        "TPU_SKIP_MDS_QUERY": "1",
        "TORCH_TPU_TOPOLOGY": "2,2,1",
        "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(f"127.0.0.1:{8070 + n}" for n in range(4)),
        "MEGASCALE_NUM_SLICES": None,
        "TPU_DIST_ADDR": None,
    }
    assert all({name: worker.get(name) for name in expected} == expected for worker in workers)

    workers = lab.tpurun("--virtual tpu7x:1x1x1 --slices 2", env=env).finish().workers(4)
    assert column(workers, "MEGASCALE_SLICE_ID") == ["0", "0", "1", "1"]
    assert set(column(workers, "MEGASCALE_COORDINATOR_ADDRESS")) == {"127.0.0.1:8080"}
    assert set(column(workers, "TORCH_TPU_TOPOLOGY")) == {"1,1,1,2"}


def test_a_virtual_slice_without_torch_tpu_says_what_to_install(lab):
    job = lab.tpurun("--virtual v5e:2x2", env=lab.bare_python())
    job.refused("needs torch-tpu", '"tpu-dist[virtual]" && pip install --no-deps torch-tpu==0.2.0')
    lab.fake_chips("0x006f", 1)
    job = lab.tpurun("--virtual v5e:2x2", env=lab.bare_python())
    job.refused("needs torch-tpu", 'pip install "tpu-dist[tpu]"')
