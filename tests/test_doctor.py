"""`tpu-dist doctor` and `bench`: on this machine, on faked TPU hosts, and as the hardware self-test."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launcher.harness import SEES_FAKED_CHIPS, TOKEN, Lab, all_gone, free_port, until
from pool import BIN
from tpu_dist import _patches
from tpu_dist._selftest import catalog

SABOTEUR = Path(__file__).with_name("saboteur.py")
SWITCHES = {"TPU_SKIP_MDS_QUERY": "1", "TPU_DIST_VIRTUAL_STRICT": "1"}
V5P, V6E, TPU7X = "0x0062", "0x006f", "0x0076"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=500, env=os.environ | SWITCHES)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    lab.env |= SWITCHES
    del lab.env["TORCH_DEVICE_BACKEND_AUTOLOAD"]
    yield lab
    lab.close()


def shell_script(lab, name, text):
    Path(path := lab.script(f"#!/bin/sh\n{text}\n", name)).chmod(0o755)
    return path


def test_doctor_passes():
    healthy = run(BIN / "tpu-dist", "doctor")
    assert healthy.returncode == 0 and re.search(r"ok +virtual job", healthy.stdout), healthy.stdout
    assert all(f"  {patch.target} [" in healthy.stdout for patch in _patches.TABLE), healthy.stdout
    assert "[applied]" in healthy.stdout


def test_doctors_job_finds_a_product_that_uses_an_earlier_operand(lab):
    job = lab.tpurun("--virtual v5e:1x1", SABOTEUR, "tpu_dist._selftest.quick", "tpu", "patches").finish(1)
    assert "products of torch.float32[512, 512] by [512, 512] differ from the CPU's" in job.err, job


def test_bench_verifies_every_peer(tmp_path):
    arguments = [
        "--peers",
        "gloo",
        "mpich",
        "--sizes",
        "8,4K",
        "--seconds",
        "0.01",
        "--json",
        tmp_path / "rows",
    ]
    done = run(BIN / "tpu-dist", "bench", *arguments)
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    assert done.stdout.count(" yes") == len(rows) == 10, done.stderr
    assert all(set(row["seconds"]) == {"tpu_dist", "gloo", "mpich", "copy"} for row in rows)


V5P_16 = {"TPU_ACCELERATOR_TYPE": "v5p-16", "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2", "TPU_WORKER_ID": 1}
SLURM_STEP = {"SLURM_JOB_ID": 81, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_PROCID": 1, "PET_NNODES": 2}
HOSTS = {
    "v6e-8": (V6E, 8, {"TPU_ACCELERATOR_TYPE": "v6e-8", **SLURM_STEP}, "2,4,1"),
    "v5p-16": (V5P, 4, V5P_16, "2,2,1"),
    "v5p-16 with no list": (V5P, 4, {"TPU_ACCELERATOR_TYPE": "v5p-16"}, "2,2,1"),
    "tpu7x": (TPU7X, 8, {"TPU_TOPOLOGY": "2x2x1"}, "2,2,1,2"),
}
# The core's own count of devices takes an import of torch, and cannot see a faked bus.
WITHOUT_PROBE = """
import sys
from tpu_dist import __main__
from tpu_dist.cli import doctor
doctor.PROBE = "print([0, []])"
sys.exit(__main__.main())
"""


def jobs_of(lab, *arguments, env, code=0, tpu_exit=0, starts=False):
    """The command's process, and each job that it started, as its size, topology and virtual slice."""
    recorder = f"""
        [ "$1" = -u ] || exec "{sys.executable}" "$@"
        [ "$RANK" != 0 ] || echo "$WORLD_SIZE ${{TORCH_TPU_TOPOLOGY:-cpu}} $TPU_DIST_VIRTUAL" >> jobs
        [ "$RANK" != 0 ] || [ -z "$TORCH_TPU_TOPOLOGY" ] || [ -n "$TPU_DIST_VIRTUAL" ] || {{
            for statuses; do :; done
            ! {str(starts).lower()} || echo {{}} > "$statuses"
            exit {tpu_exit}
        }}
    """
    (record := lab.folder / "jobs").write_text("")
    env = {**env, "PYTHON_EXEC": shell_script(lab, "recorder", recorder)}
    process = lab.spawn(sys.executable, "-c", WITHOUT_PROBE, *arguments, env=env).finish(code, timeout=30)
    return process, [line.strip() for line in record.read_text().splitlines()]


@pytest.mark.parametrize("host", HOSTS)
def test_doctor_and_bench_start_the_right_jobs_on_a_tpu_host(lab, host):
    chip, devices, env, topology = HOSTS[host]
    lab.fake_chips(chip, devices)
    cpu, virtual, tpu = "2 cpu", "2 1,2,1 v5p:1x2x1", f"{devices} {topology}"
    doctor, jobs = jobs_of(lab, "doctor", env=env)
    assert jobs == [cpu, virtual, tpu] and "FAIL" not in doctor.out and "ok    TPU job" in doctor.out, doctor
    assert ("on every host of it: tpu-dist doctor --hardware" in doctor.out) == host.startswith("v5p-16")
    assert jobs_of(lab, "bench", env=env)[1] == [cpu]
    assert jobs_of(lab, "bench", "--device", "tpu", env=env)[1] == [tpu]
    assert jobs_of(lab, "bench", "--device", "tpu", "--virtual", "v5p:1x2x1", env=env)[1] == [virtual]


def test_doctor_fails_a_tpu_job_unless_the_rest_of_the_slice_may_be_to_blame(lab):
    assert jobs_of(lab, "bench", "--device", "tpu", env={})[1] == ["2 1,2,1 v5p:1x2x1"]
    chips = lab.fake_chips(V5P, 4)
    assert "FAIL  TPU job" in jobs_of(lab, "doctor", env={}, tpu_exit=1, code=1)[0].out
    assert "--    TPU job" in jobs_of(lab, "doctor", env=V5P_16, tpu_exit=1)[0].out
    assert "FAIL  TPU job" in jobs_of(lab, "doctor", env=V5P_16, tpu_exit=1, starts=True, code=1)[0].out
    (lab.folder / "root" / "proc").symlink_to("/proc")
    with chips[0].open() as chip:
        holder = lab.spawn("sleep", 600, stdin=chip)
    assert f"in use: process {holder.pid}" in jobs_of(lab, "doctor", env={})[0].out


RAISES_EARLY = f"""
    import os, sys, time
    if os.environ["LOCAL_RANK"] != "1":
        time.sleep(600)
    {SEES_FAKED_CHIPS}
    import torch
    print("devices", torch.accelerator.device_count(), "at", time.time())
    raise ValueError("a typing error")
"""


@pytest.mark.parametrize("host", ["v6e-8", "v5p-16", "tpu7x"])
def test_a_worker_that_raises_before_its_first_tensor_ends_the_job_at_once(lab, host):
    chip, devices, env, _ = HOSTS[host]
    lab.fake_chips(chip, devices)
    env = {name: value for name, value in env.items() if name not in SLURM_STEP}
    env |= {"TPU_LOG_DIR": lab.folder / "logs", "MASTER_PORT": free_port()}
    script = lab.script(RAISES_EARLY)
    job = lab.tpurun("", script, env=env)
    workers = [0] if host == "v5p-16" else []
    others = [lab.tpurun("--no-python", "sleep", 600, env=env | {"TPU_WORKER_ID": n}) for n in workers]
    [raised_at] = job.expect(rf"devices {devices} at (.*)")
    for each in job, *others:
        assert "ValueError: a typing error" in each.finish(1, timeout=20).err, each
    assert time.time() - float(raised_at) < 15
    # With no chip behind the bus the plugin fails at once. On a TPU it would wait for the rest of the slice.
    assert "runtime initialization deferred" in job.err and "initialize the PjRt plugin" not in job.err, job


def checks_of(report):
    return {check["name"]: check for check in report["checks"]}


def test_the_self_test_passes_on_the_virtual_slice(lab):
    doctor = lab.spawn(BIN / "tpu-dist", "doctor", "--hardware").finish(timeout=550)
    assert "on a virtual v5e:2x2 slice, not on a TPU" in doctor.out and "FAIL" not in doctor.out, doctor
    report = json.loads((lab.folder / "tpu-dist-report.json").read_text())
    checks = checks_of(report)
    assert (report["format"], report["passed"], report["versions"]["torch-tpu"]) == (1, True, "0.2.0")
    assert checks.keys() == {"start", *catalog.CHECKS, "exit"}
    assert {name for name, check in checks.items() if check["status"] != "passed"} == set()
    assert [checks[name]["attempt"] for name in ("cold-cache", "warm-cache")] == [0, 1]
    assert [set(row["seconds"]) for row in report["timings"]] == [{"tpu_dist", "torch-tpu"}] * 5
    [timed] = checks["forms"]["observed"]
    assert [set(row["seconds"]) for row in timed["values"].values()] == [{"plain", "form"}] * 8
    assert not list((lab.folder / "tmp").iterdir())


def test_the_self_test_passes_on_one_device(lab):
    command = [BIN / "tpu-dist", "doctor", "--hardware", "--virtual", "v5e:1x1", "--checks", "device"]
    doctor = lab.spawn(*command).finish(timeout=200)
    assert "ok    device" in doctor.out and "FAIL" not in doctor.out, doctor


def test_the_self_test_reports_wrong_results_crashes_and_hangs_from_any_host(lab):
    """Two faked hosts are a slice each. Their workers run on the virtual slice, under the saboteur."""
    lab.fake_chips(V6E, 1)
    package, engine = (importlib.util.find_spec(name) for name in ("tpu_dist", "xla_plugins"))
    worker = f"""
        export TPU_DIST_VIRTUAL=v6e:1x1 TPU_DIST_VIRTUAL_SLICES=2
        export TPU_LIBRARY_PATH="{package.submodule_search_locations[0]}/libtpu_dist_virtual_slice.so"
        export TPU_DIST_VIRTUAL_ENGINE="{engine.submodule_search_locations[0]}/xla_cpu_pjrt/xla_cpu_pjrt.so"
        exec "{sys.executable}" -u "{SABOTEUR}" "$3" "$4"
    """
    env = {
        "PYTHON_EXEC": shell_script(lab, "worker", worker),
        "TPU_WORKER_HOSTNAMES": "127.0.0.1",
        "TPU_TOPOLOGY": "1x1",
        "MEGASCALE_NUM_SLICES": 2,
        "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "TPU_DIST_TOKEN": TOKEN,
        "HF_TOKEN": "hf_not_to_be_sent",
    }
    command = [
        BIN / "tpu-dist",
        "doctor",
        "--hardware",
        "--checks",
        "Topology, device,vote,barrier,assignment,",
    ]
    doctors = [
        lab.spawn(*command, "--output", f"{host}.json", env=env | {"MEGASCALE_SLICE_ID": host})
        for host in (0, 1)
    ]
    assert all("FAIL  device" in doctor.finish(1, timeout=400).out for doctor in doctors)
    texts = [(lab.folder / f"{host}.json").read_text() for host in (0, 1)]
    first, second = (checks_of(json.loads(text)) for text in texts)
    for checks in first, second:
        failed = {name for name, check in checks.items() if check["status"] == "failed"}
        assert failed == {"topology", "device", "barrier"}, doctors
        assert [checks[name]["status"] for name in ("vote", "assignment", "exit")] == [
            "skipped",
            "passed",
            "passed",
        ]
    problems = {(problem["text"].split(";")[0], *problem["ranks"]) for problem in first["device"]["problems"]}
    assert problems == {
        ("all_gather_single of bfloat16: 1 of 30 values are wrong", 1),
        ("reduce of int32 took another route: it counted {'host_calls': 1}, not ['device_calls']", 0, 1),
    }
    assert any("Fatal Python error: Aborted" in line for line in second["topology"]["log"])
    assert any("in hang" in line for line in first["barrier"]["log"])
    assert "secrets: <removed> <removed>" in texts[1]
    assert not any(secret in text for text in texts for secret in (TOKEN, env["HF_TOKEN"]))


SMALL_SELF_TEST = [BIN / "tpu-dist", "doctor", "--hardware", "--checks", "bits", "--virtual", "v5e:1x1"]


def with_torch(lab, text):
    """Variables under which importing torch runs this instead."""
    return {"PYTHONPATH": Path(lab.script(text, "site/torch.py")).parent}


def outcomes(lab):
    report = json.loads((lab.folder / "tpu-dist-report.json").read_text())
    assert not report["passed"]
    return [(check["name"], check["status"]) for check in report["checks"]], report["checks"]


def test_the_self_test_gives_up_when_workers_cannot_start(lab):
    lab.spawn(*SMALL_SELF_TEST, env=with_torch(lab, "raise ImportError('no libtpu')")).finish(1)
    statuses, checks = outcomes(lab)
    assert statuses == [("start", "failed"), ("start", "failed"), ("bits", "not run"), ("exit", "not run")]
    assert checks[0]["problems"][0]["text"] == "starting: ImportError: no libtpu"


def test_the_self_test_writes_its_file_and_ends_its_workers_when_stopped(lab):
    stuck = "import os, time; print('stuck'); open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    doctor = lab.spawn(*SMALL_SELF_TEST, env=with_torch(lab, stuck))
    pid = until(lambda: (lab.folder / "pid").exists() and (lab.folder / "pid").read_text(), lambda: doctor)
    doctor.popen.terminate()
    doctor.finish(143)
    all_gone([pid])
    statuses, checks = outcomes(lab)
    assert statuses == [("start", "failed"), ("bits", "not run"), ("exit", "failed")]
    assert "[rank0]: stuck" in checks[0]["log"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("--hardware --output absent/report", 2, "absent/report"),
        ("--hardware --virtual v5e:3x3", 1, "FAIL  self-test"),
        ("--hardware --checks vote,vot", 2, "is not a list of these: lazy-start"),
        ("--hardware --check-timeout nan", 2, "seconds from 1"),
        ("--virtual v5e:2x2", 2, "--virtual needs --hardware"),
    ],
)
def test_a_wrong_request_for_the_self_test_is_explained(lab, arguments, code, words):
    doctor = lab.spawn(BIN / "tpu-dist", "doctor", *arguments.split()).finish(code)
    assert words in doctor.out + doctor.err, doctor
