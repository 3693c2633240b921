"""Chips from a fake sysfs tree, and platforms from fake variables and a metadata server on loopback."""

import http.server
import json
import os
import re
import shutil
import socket
import struct
import sys
import threading
from pathlib import Path

import pytest

from .harness import PUPPET, TOKEN, TPURUN, column, free_port

V4, V5P, V5E, V6E, TPU7X = "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"
TPU8T, TPU8I = "0x007c", "0x0083"


def plan(lab, flags="", **env):
    """The dry run's text, and each variable's values in the order of the local ranks."""
    job = lab.tpurun(f"--dry-run {flags}", env={"TPU_DIST_TOKEN": TOKEN, **env}).finish()
    variables = {}
    for name, value in re.findall(r"^  (\w+)=(.*)", job.out, re.MULTILINE):
        variables[name] = f"{variables[name]} {value}" if name in variables else value
    return variables | {"text": job.out, "notes": job.err}


def has(variables, **expected):
    assert {name: variables.get(name) for name in expected} == expected


def addresses(hosts, per_host=4, base=8070):
    return ",".join(f"{host}:{base + n}" for host in hosts for n in range(per_host))


@pytest.mark.parametrize(
    ("device", "count", "flags", "workers", "topology"),
    [
        (V4, 4, "", 4, "2,2,1"),
        (V5P, 4, "--nproc-per-node 2", 2, "1,2,1"),
        (V5E, 1, "--nproc-per-node tpu", 1, "1,1,1"),
        (V6E, 8, "--nproc-per-node auto", 8, "2,4,1"),
        (TPU7X, 8, "", 8, "2,2,1,2"),
        (TPU8T, 4, "", 4, "2,2,1"),
        (TPU8I, 8, "", 8, "4,1,1,2"),
        (TPU8I, 8, "--nproc-per-node 4", 4, "2,1,1,2"),
    ],
)
def test_a_tpu_host_needs_no_flags(lab, device, count, flags, workers, topology):
    lab.fake_chips("0x0042", 1)  # Google's network card
    lab.fake_chips(device, count + 1)[0].unlink()  # and a chip that this container was not given
    # Behind another program, the workers' Python is unknown, and so is not asked for libtpu.
    env = {"MEGASCALE_SLICE_ID": 3, "TPU_LIBRARY_PATH": None}
    job = lab.tpurun(f"{flags} --no-python", "env", sys.executable, PUPPET, env=env)
    seen = job.finish().workers(workers)
    has(
        seen[0],
        WORLD_SIZE=str(workers),
        TORCH_TPU_TOPOLOGY=topology,
        TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses(["127.0.0.1"], workers),
        MEGASCALE_SLICE_ID=None,
        TPU_LIBRARY_PATH=None,
    )
    assert len({worker["TORCH_TPU_XPROF_SESSION_ID"] for worker in seen}) == 1


def test_chips_that_the_core_cannot_open_are_named_and_not_counted(lab):
    lab.fake_chips(V4, 1)[0].unlink()
    lab.script("", "root/sys/bus/pci/devices/0000:00:00.0/accel/accel0/dev")
    lab.script("", "root/dev/accel0")
    seen = plan(lab, "--nproc-per-node 3")
    has(seen, WORLD_SIZE="3", TORCH_TPU_TOPOLOGY=None)
    assert "cannot use the 1 chip under /dev/accel*" in seen["notes"]
    lab.tpurun("--nproc-per-node tpu").refused("/dev/vfio only")


def test_a_visible_chip_of_tpu7x_is_two_devices(lab):
    lab.fake_chips(TPU7X, 8)
    has(plan(lab, TPU_VISIBLE_CHIPS="3"), TPU_VISIBLE_DEVICES="6 7", TORCH_TPU_TOPOLOGY="1,1,1,2")
    has(plan(lab, TPU_VISIBLE_CHIPS=" 2, 3,"), TPU_VISIBLE_DEVICES="4 5 6 7", TORCH_TPU_TOPOLOGY="1,2,1,2")
    has(plan(lab, TPU_VISIBLE_CHIPS="0,1,2,3"), WORLD_SIZE="8")
    # Ray sets both.
    has(plan(lab, TPU_VISIBLE_CHIPS="1", TPU_VISIBLE_DEVICES="2,3"), TPU_VISIBLE_DEVICES="2 3")
    lab.tpurun("", env={"TPU_VISIBLE_CHIPS": "4"}).refused("TPU chips 0 to 3")


def test_what_the_user_has_set_is_respected(lab):
    lab.fake_chips(V5P, 4)
    has(
        plan(lab, TPU_VISIBLE_CHIPS="3,2"),
        TPU_VISIBLE_DEVICES="3 2",
        TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses(["127.0.0.1"], 2, base=8072),
    )
    has(
        plan(lab, TORCH_TPU_BASE_PORT=9000),
        TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses(["127.0.0.1"], base=9000),
    )
    mine = {"TORCH_TPU_TOPOLOGY": "2,1,2", "TORCH_TPU_SLICEBUILDER_ADDRESSES": "a:1,a:2,a:3,a:4"}
    has(plan(lab, **mine), **mine)
    has(plan(lab, "--no-tpu --nproc-per-node 7"), WORLD_SIZE="7", TORCH_TPU_TOPOLOGY=None)


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ("--nproc-per-node 3", {}, "one of 1, 4, 8"),
        ("--nproc-per-node 5", {}, "more than this host's 4 TPU devices"),
        ("--nnodes 2", {}, "set TPU_TOPOLOGY"),
        ("--nnodes 3", {"TPU_TOPOLOGY": "4x4"}, "16 devices, which 3 hosts with 4 workers each do not fill"),
        ("", {"TPU_TOPOLOGY": "big"}, "TPU_TOPOLOGY"),
        ("", {"TPU_VISIBLE_DEVICES": "7"}, "devices 0 to 3"),
        ("", {"TORCH_TPU_BASE_PORT": "65535"}, "TORCH_TPU_BASE_PORT"),
        ("", {"TPU_WORKER_HOSTNAMES": "a,b"}, "neither TPU_WORKER_ID nor JOB_COMPLETION_INDEX"),
        ("", {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "2"}, "lists only 2 hosts"),
        ("", {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "one"}, "TPU_WORKER_ID"),
    ],
)
def test_a_job_that_does_not_fit_the_hardware_gets_one_message(lab, flags, env, words):
    lab.fake_chips(V5E, 4)
    lab.tpurun(f"--dry-run {flags}", env={"TPU_DIST_TOKEN": TOKEN, **env}).refused(words)


def test_a_chip_in_use_is_reported_with_its_holder(lab):
    chips = lab.fake_chips(V5P, 4)
    (lab.folder / "root" / "proc").symlink_to("/proc")
    with chips[2].open() as chip:
        holder = lab.spawn("sleep", 600, stdin=chip)
    lab.tpurun("").refused(f"process {holder.pid} (sleep) holds {chips[2]}")
    lab.tpurun("", env={"TPU_VISIBLE_DEVICES": "0,1"}).finish()
    holder.kill()
    lab.tpurun("").finish()


def test_a_gke_pod_knows_its_place(lab):
    lab.fake_chips(V6E, 4)
    hosts = [f"train-{n}.svc" for n in range(4)]
    pod = {"TPU_WORKER_HOSTNAMES": ",".join(hosts), "TPU_TOPOLOGY": "4x4", "JOB_COMPLETION_INDEX": 2}
    expected = {"TORCH_TPU_TOPOLOGY": "4,4,1", "TORCH_TPU_SLICEBUILDER_ADDRESSES": addresses(hosts)}
    has(
        plan(lab, **pod),
        RANK="8 9 10 11",
        WORLD_SIZE="16",
        MASTER_ADDR=hosts[0],
        MASTER_PORT="29500",
        **expected,
    )
    has(plan(lab, "--node-rank 1 --master-port 7", **pod), RANK="4 5 6 7", MASTER_PORT="7")
    has(plan(lab, "--standalone", **pod), WORLD_SIZE="4", TORCH_TPU_TOPOLOGY="2,2,1")


@pytest.mark.parametrize(("device", "kind"), [(V5E, "v5litepod-8"), (V6E, "v6e-8")])
def test_a_2x4_may_be_two_hosts_of_four(lab, device, kind):
    lab.fake_chips(device, 4)
    pod = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": 1, "TPU_ACCELERATOR_TYPE": kind}
    expected = {"TORCH_TPU_TOPOLOGY": "2,4,1", "TORCH_TPU_SLICEBUILDER_ADDRESSES": addresses("ab")}
    has(plan(lab, **pod), RANK="4 5 6 7", LOCAL_RANK="0 1 2 3", WORLD_SIZE="8", **expected)


def test_xpks_name_for_tpu7x_describes_the_slice(lab):
    lab.fake_chips(TPU7X, 8)
    pod = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": 1, "TPU_ACCELERATOR_TYPE": "tpu7-16"}
    has(plan(lab, **pod), WORLD_SIZE="16", TORCH_TPU_TOPOLOGY="2,2,2,2")


def test_workers_that_outnumber_their_cpus_get_one_warning(lab):
    one_cpu = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    job = lab.tpurun("--nproc-per-node 3", inside=one_cpu).finish()
    assert job.err.count("3 workers share 1 CPU,") == 1 and "--cpus-per-task" in job.err
    assert "3 workers share 1 CPU," in lab.tpurun("--dry-run --nproc-per-node 3", inside=one_cpu).finish().out
    assert lab.tpurun("", inside=one_cpu).finish().err == ""
    # A virtual slice is warned only of CPUs that its machine has, and keeps from it.
    virtual = "--dry-run --virtual v5e:16x16", PUPPET
    is_confined = int(plan(lab, "--nproc-per-node cpu")["WORLD_SIZE"]) < os.cpu_count()
    for inside, is_warned in (one_cpu, os.cpu_count() > 1), ((), is_confined):
        job = lab.tpurun(*virtual, inside=inside, env=lab.fake_virtual_slice())
        assert ("256 workers share" in job.finish().out) == is_warned


@pytest.mark.parametrize(
    "given", [{}, {"MEGASCALE_SLICE_ID": 2, "MEGASCALE_COORDINATOR_ADDRESS": "set-job-0-0.set"}]
)
def test_a_jobset_gives_each_slice_consecutive_ranks(lab, given):
    hosts = ["set-job-2-0.set", "set-job-2-1.set"]
    pod = {"TPU_WORKER_HOSTNAMES": ",".join(hosts), "TPU_WORKER_ID": 1, "MEGASCALE_NUM_SLICES": 3}
    has(
        plan(lab, TPU_ACCELERATOR_TYPE="tpu-v5p-slice", TPU_TOPOLOGY="2x2x2", **pod, **given),
        RANK="20 21 22 23",
        WORLD_SIZE="24",
        MASTER_ADDR="set-job-0-0.set",
        MEGASCALE_COORDINATOR_ADDRESS="set-job-0-0.set:8080",
        MEGASCALE_NUM_SLICES="3",
        MEGASCALE_SLICE_ID="2",
        TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses(hosts),
    )


def test_megascale_gets_the_port_on_which_the_core_listens(lab):
    lab.fake_chips(V6E, 4)
    pod = {
        "TPU_WORKER_HOSTNAMES": "b",
        "TPU_TOPOLOGY": "2x2",
        "MEGASCALE_NUM_SLICES": 2,
        "MEGASCALE_SLICE_ID": 1,
    }
    for given in "a:8081", " a ", "a:8080":
        seen = plan(lab, MEGASCALE_COORDINATOR_ADDRESS=given, **pod)
        has(seen, MEGASCALE_COORDINATOR_ADDRESS="a:8080")
        assert ("in place of port" in seen["notes"]) == (given == "a:8081")


def test_a_gke_pod_may_list_its_slice_as_process_addresses(lab):
    lab.fake_chips(TPU7X, 8)
    pod = {"TPU_TOPOLOGY": "2x2x2", "TPU_WORKER_ID": 1}
    expected = {"WORLD_SIZE": "16", "TORCH_TPU_SLICEBUILDER_ADDRESSES": addresses(["a.svc", "b.svc"], 8)}
    for listed in (
        {"TPU_PROCESS_ADDRESSES": "a.svc:8471,b.svc:8471"},
        {"TPU_PROCESS_ADDRESSES": " a.svc:8471, b.svc:8471,", "TPU_WORKER_HOSTNAMES": "localhost"},
        {"TPU_PROCESS_ADDRESSES_PATH": lab.script("a.svc:8471,b.svc:8471\r\n", "addresses")},
    ):
        has(plan(lab, **pod, **listed), GROUP_RANK="1", MASTER_ADDR="a.svc", **expected)
    [worker, *_] = lab.tpurun("--standalone", env=pod | listed).finish().workers(8)
    has(worker, WORLD_SIZE="8", TPU_PROCESS_ADDRESSES_PATH=None)
    lab.tpurun("", env=pod | {"TPU_PROCESS_ADDRESSES": "a:b"}).refused("TPU_PROCESS_ADDRESSES")
    lab.tpurun("", env=pod | {"TPU_PROCESS_ADDRESSES_PATH": "absent"}).refused("_PATH=absent")


ASKING_LINES = [
    "--standalone",
    "--nnodes=1",
    "--nnodes 1:1 --rdzv-backend c10d --rdzv-endpoint tpu09:29400",
    "--rdzv_backend c10d --rdzv_endpoint=localhost:0",
    "--rdzv_backend c10d --rdzv_endpoint=tpu10:0",
    "--master_port 0",
]
LOOPBACK_LINES = [
    "--rdzv_backend c10d --rdzv_endpoint=LOCALHOST",
    "--rdzv_backend c10d --rdzv_endpoint=[::1]:29400",
    "--rdzv_backend etcd --rdzv_endpoint=127.0.0.1:2379",
    "--master_addr 127.0.0.1 --master_port 29501",
    "--master_addr localhost --node_rank 0",
]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"TPU_TOPOLOGY": "4x4"}, "4 of the 16 devices of a v6e:4x4 slice"),
        ({"TPU_TOPOLOGY": "2x4"}, "4 of the 8 devices"),
        ({"TPU_ACCELERATOR_TYPE": " V6E-16 "}, "4 of the 16 devices"),
        ({"TPU_TOPOLOGY": "4x4", "TPU_WORKER_HOSTNAMES": "localhost"}, "1 host listed"),
        ({"TPU_TOPOLOGY": "4x4", "TPU_WORKER_HOSTNAMES": " , "}, "nothing names the others"),
        ({"TPU_ACCELERATOR_TYPE": "v6e-16", "TORCH_TPU_TOPOLOGY": "2,2,1"}, "4 of the 16 devices"),
        ({"TPU_ACCELERATOR_TYPE": "v6e-4", "MEGASCALE_NUM_SLICES": 2}, "one of 2 slices"),
        ({"TPU_WORKER_ID": 2}, "worker 2 of a slice"),
        ({"TPU_TOPOLOGY": "2x4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": 1}, "4 of the 8"),
        (
            {"TORCH_TPU_TOPOLOGY": "4,4,1", "TORCH_TPU_SLICEBUILDER_ADDRESSES": addresses("abcd")},
            "4 of the 16",
        ),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": 1, "MASTER_ADDR": "localhost"}, "MASTER_ADDR"),
    ],
)
def test_a_host_of_a_larger_slice_runs_alone_only_if_asked(lab, env, words):
    lab.fake_chips(V6E, 4)
    for flags in "", "--nproc-per-node 4", "--rdzv-backend c10d --master-port 29501":
        lab.tpurun(flags, env=env).refused(words, "--standalone")
    for flags in LOOPBACK_LINES:
        lab.tpurun(flags, env=env).refused("--standalone")
    alone = {"TORCH_TPU_TOPOLOGY": "2,2,1", "TORCH_TPU_SLICEBUILDER_ADDRESSES": addresses(["127.0.0.1"])}
    for flags in ASKING_LINES:
        has(plan(lab, flags, **env), WORLD_SIZE="4", **alone)


def test_a_host_that_holds_its_whole_slice_or_no_tpu_needs_no_flag(lab):
    has(plan(lab, TPU_TOPOLOGY="4x4", TPU_ACCELERATOR_TYPE="v6e-16", TPU_WORKER_ID=2), WORLD_SIZE="1")
    lab.fake_chips(V6E, 4)
    has(plan(lab, TPU_ACCELERATOR_TYPE="v6e-4", JOB_COMPLETION_INDEX=3), WORLD_SIZE="4")
    has(plan(lab, TPU_ACCELERATOR_TYPE="v6e-8", TPU_WORKER_HOSTNAMES="localhost"), WORLD_SIZE="4")
    has(plan(lab, "--no-tpu", TPU_TOPOLOGY="4x4"), WORLD_SIZE="1")


def test_an_indexed_job_supplies_the_node_rank(lab):
    has(plan(lab, "--nnodes 3 --master-addr job-0.svc", JOB_COMPLETION_INDEX=2), RANK="2")


@pytest.mark.parametrize("backend", ["", "--rdzv-backend c10d"])
def test_pods_that_start_in_any_order_get_ranks_in_physical_order(lab, backend):
    lab.fake_chips(V5P, 4)
    shared = {"TPU_ACCELERATOR_TYPE": "v5p-16", "MEGASCALE_NUM_SLICES": 2, "MASTER_PORT": free_port()}
    names = [["127.0.0.1", "127.0.0.2"], ["127.0.0.3", "127.0.0.4"]]
    pods = {}
    for index, worker in (1, 1), (0, 1), (1, 0), (0, 0):
        own = {
            "MEGASCALE_SLICE_ID": index,
            "TPU_WORKER_ID": worker,
            "TPU_WORKER_HOSTNAMES": ",".join(names[index]),
        }
        pods[index, worker] = lab.tpurun(
            backend, env={**shared, **own, "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1"}
        )
    for (index, worker), pod in pods.items():
        seen = pod.finish().workers(4)
        assert column(seen, "RANK") == [str(8 * index + 4 * worker + n) for n in range(4)]
        has(seen[0], MEGASCALE_SLICE_ID=str(index), TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses(names[index]))


STEP = {"SLURM_JOB_ID": 81, "SLURM_STEP_NODELIST": "tpu[09-10],big", "SLURM_NTASKS": 3, "SLURM_PROCID": 2}


def test_a_slurm_step_is_one_job(lab):
    first = plan(lab, "--nproc-per-node 2", **STEP)
    has(first, RANK="4 5", WORLD_SIZE="6", MASTER_ADDR="tpu09", TORCHELASTIC_RUN_ID="slurm-81.0")
    assert first["MASTER_PORT"] != plan(lab, **STEP | {"SLURM_JOB_ID": 82})["MASTER_PORT"]
    has(plan(lab, "--nnodes 1", **STEP), WORLD_SIZE="1")
    has(plan(lab, **STEP | {"SLURM_STEP_NODELIST": None, "SLURM_JOB_NODELIST": "a,b"}), WORLD_SIZE="1")
    lab.tpurun("--dry-run", env=STEP | {"SLURM_NTASKS": 12}).refused("srun --ntasks-per-node=1")
    lab.tpurun("--dry-run", env=STEP | {"SLURM_STEP_NODELIST": "n[1-"}).refused("SLURM_STEP_NODELIST")


def test_a_one_host_line_stays_on_one_host_in_a_slurm_step(lab):
    for step in STEP, STEP | {"SLURM_NTASKS": 12}, STEP | {"SLURM_STEP_NODELIST": "n[1-"}:
        for flags in ASKING_LINES + LOOPBACK_LINES:
            has(plan(lab, f"--nproc_per_node=2 {flags}", **step), RANK="0 1", WORLD_SIZE="2")
    seen = plan(lab, MASTER_ADDR="localhost", **STEP)
    assert seen["WORLD_SIZE"] == "1" and "no other can reach MASTER_ADDR=localhost" in seen["notes"]
    job = lab.tpurun("--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0", env=STEP).finish()
    assert column(job.workers(2), "WORLD_SIZE") == ["2", "2"] and "Slurm describes 3 hosts" in job.err
    for flags in (
        "--rdzv-backend c10d --rdzv-endpoint tpu09:29400",
        "--rdzv-backend etcd --rdzv-endpoint localhost --local-addr big",
        "--master-addr localhost --node-rank 2",
        "--nnodes 3 --master-addr localhost",
    ):
        has(plan(lab, flags, **STEP), WORLD_SIZE="3")


def test_the_tasks_of_a_slurm_step_meet(lab):
    step = STEP | {"SLURM_STEP_NODELIST": "127.0.0.[1-3]", "SLURM_JOB_ID": os.getpid()}
    tasks = [lab.tpurun("", env=step | {"SLURM_PROCID": task}) for task in (2, 1, 0)]
    assert [task.finish().workers(1)[0]["RANK"] for task in tasks] == ["2", "1", "0"]


@pytest.fixture
def metadata():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            value = server.attributes.get(self.path.removeprefix("/computeMetadata/v1/instance/attributes/"))
            body, fault = (value or "").encode(), server.faults.pop(0) if server.faults else None
            if fault == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                os.close(self.connection.detach())
            elif fault == "silent":
                self.rfile.read()
            else:
                status = 403 if self.headers["Metadata-Flavor"] != "Google" else 200 if value else 404
                self.send_response(fault if isinstance(fault, int) else status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body[: len(body) // 2] if fault == "half" else body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.faults = [], []
        server.env = {"GCE_METADATA_IP": f"127.0.0.1:{server.server_port}", "TPU_SKIP_MDS_QUERY": None}
        server.attributes = {
            "accelerator-type": "v5p-16",
            "agent-worker-number": "1",
            "worker-network-endpoints": "w-0:id:127.0.1.5,w-1:id:127.0.1.6",
            "tpu-env": "TOPOLOGY: '2x2x2'\nZONE: 'here'\n",
        }
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_a_tpu_vm_learns_its_slice_from_metadata(lab, metadata):
    lab.fake_chips(V5P, 4)
    expected = {"TORCH_TPU_SLICEBUILDER_ADDRESSES": addresses(["127.0.1.5", "127.0.1.6"])}
    has(
        plan(lab, **metadata.env),
        RANK="4 5 6 7",
        MASTER_ADDR="127.0.1.5",
        TORCH_TPU_TOPOLOGY="2,2,2",
        **expected,
    )
    has(plan(lab, TPU_WORKER_ID=0, **metadata.env), RANK="0 1 2 3")
    metadata.attributes["tpu-env"] += (
        "MEGASCALE_NUM_SLICES: '2'\nMEGASCALE_SLICE_ID: '1'\nMEGASCALE_COORDINATOR_ADDRESS: '127.0.1.1:8080'"
    )
    has(
        plan(lab, **metadata.env),
        RANK="12 13 14 15",
        MEGASCALE_COORDINATOR_ADDRESS="127.0.1.1:8080",
        **expected,
    )


def test_defaults_and_leftovers_do_not_hide_the_rest_of_a_slice(lab, metadata):
    leftovers = [{"TPU_PROCESS_ADDRESSES": "a:1,b:1"}, {"TPU_PROCESS_ADDRESSES_PATH": "/no/such/file"}]
    for env in leftovers:
        has(plan(lab, "--nproc-per-node 2", **env), WORLD_SIZE="2")
    lab.fake_chips(V5P, 4)
    for env in (
        {"TPU_PROCESS_ADDRESSES": "localhost:8476,localhost:8477"},
        {"TPU_PROCESS_ADDRESSES": "127.0.1.5:8471,127.0.1.6:8471"},
        {"TPU_WORKER_HOSTNAMES": "localhost"},
        {"TPU_WORKER_HOSTNAMES": "a,b", **leftovers[1]},
    ):
        has(plan(lab, **env, **metadata.env), RANK="4 5 6 7", WORLD_SIZE="8")
    lab.tpurun("--master-addr localhost", env=metadata.env).refused("4 of the 8 devices", "--standalone")
    has(plan(lab, "--standalone", **leftovers[1], **metadata.env), WORLD_SIZE="4")


def test_metadata_is_asked_only_on_a_tpu_host(lab, metadata):
    plan(lab, **metadata.env)
    lab.fake_chips(V5P, 4)
    plan(lab, "--no-tpu", **metadata.env)
    plan(lab, "--virtual v5e:2x2", **metadata.env, **lab.fake_virtual_slice())
    plan(lab, **metadata.env | {"TPU_SKIP_MDS_QUERY": 1})
    plan(lab, **metadata.env | {"TPU_SKIP_MDS_QUERY": " TRUE"})
    plan(lab, "--standalone", **metadata.env)
    lab.script("PowerEdge R760\n", "root/sys/class/dmi/id/product_name")
    has(plan(lab, **metadata.env), WORLD_SIZE="4")
    assert metadata.asked == []
    lab.script("Google Compute Engine\n", "root/sys/class/dmi/id/product_name")
    plan(lab, **metadata.env | {"TPU_SKIP_MDS_QUERY": "FALSE "})
    assert metadata.asked


def test_metadata_is_never_asked_through_a_proxy(lab, metadata):
    lab.fake_chips(V5P, 4)
    proxy = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], f"http://127.0.0.1:{free_port()}")
    has(plan(lab, **metadata.env, **proxy), WORLD_SIZE="8")


def test_passing_metadata_errors_are_retried(lab, metadata):
    lab.fake_chips(V5P, 4)
    # `None` lets a request through, so the last attribute, the list of hosts, is the one that is cut short.
    metadata.faults += [429, 500, None, 503, "reset", None, "silent", None, "half"]
    has(plan(lab, **metadata.env), RANK="4 5 6 7", WORLD_SIZE="8", notes="")
    assert len(metadata.asked) == 10


def test_broken_metadata_stops_a_job_that_might_be_larger(lab, metadata):
    lab.fake_chips(V5P, 4)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        silent = lab.tpurun("", env=metadata.env | {"GCE_METADATA_IP": f"127.0.0.1:{mute.getsockname()[1]}"})
        metadata.faults[:] = [503] * 6
        lab.tpurun("", env=metadata.env).refused("status 503, after 6 attempts", "--standalone")
        metadata.faults[:] = [403]
        lab.tpurun("", env=metadata.env).refused("status 403", "--standalone")
        metadata.faults[:] = [403]
        lab.tpurun("", env=metadata.env | {"TPU_WORKER_HOSTNAMES": "localhost"}).refused("status 403")
        metadata.faults[:] = [403]
        lab.tpurun("--nnodes 2", env=metadata.env).refused("status 403", "set TPU_TOPOLOGY")
        del metadata.attributes["worker-network-endpoints"]
        lab.tpurun("", env=metadata.env).refused("4 of the 8 devices", "--standalone")
        metadata.attributes["tpu-env"] = "x" * (2**20 + 1)
        lab.tpurun("", env=metadata.env).refused("larger than", "--standalone")
        # The variables say enough.
        seen = plan(lab, TPU_ACCELERATOR_TYPE="v5p-8", **metadata.env)
        assert seen["WORLD_SIZE"] == "4" and "larger than" in seen["notes"]
        has(plan(lab, "--nnodes 2 --master-addr a", TPU_TOPOLOGY="2x2x2", **metadata.env), WORLD_SIZE="8")
        metadata.attributes.clear()
        has(plan(lab, **metadata.env), WORLD_SIZE="4", notes="")
        silent.refused("no answer within 2 s, after 4 attempts", "--standalone")


def test_a_dry_run_can_be_read_by_a_program(lab, metadata):
    files = lab.fake_chips(V5P, 4)
    job = lab.tpurun("--dry-run --json", env={"TPU_DIST_TOKEN": TOKEN, **metadata.env}).finish()
    assert json.loads(job.out) == {
        "platform": "TPU VM metadata",
        "hosts": 2,
        "node_rank": 1,
        "workers": 4,
        "world_size": 8,
        "slice": "v5p:2x2x2",
        "hosts_per_slice": 2,
        "virtual": False,
        "device_files": list(map(str, files)),
        "device_holders": [],
        "notes": [],
    }


def require_hwloc():
    if not Path(TPURUN).with_name("tpurun-hwloc").exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("tpurun lacks the feature hwloc")


@pytest.mark.parametrize(
    ("mode", "cpus"),
    [
        ("node", [range(24, 32), range(24, 32), range(8), range(8, 16)]),
        ("socket", [range(16, 32), range(16, 32), range(16), range(16)]),
        ("exclusive", [range(24, 28), range(28, 32), range(8), range(8, 16)]),
        ("core-complex", [range(24, 28), range(28, 32), range(4), range(8, 12)]),
    ],
)
def test_binding_follows_each_device_on_a_synthetic_machine(lab, mode, cpus):
    require_hwloc()
    lab.fake_chips(V5P, 4, numa_nodes=[3, 3, 0, 1])
    text = plan(lab, f"--numa-binding {mode}", HWLOC_SYNTHETIC="package:2 numa:2 l3:2 core:2 pu:2")["text"]
    assert re.findall("on CPUs (.*)", text) == [",".join(map(str, each)) for each in cpus]


BIND = "--numa-binding exclusive --nproc-per-node 2"
PRINT_CPUS = "import os; print(*sorted(os.sched_getaffinity(0)), sep=',')"


def bound_to(job):
    return [line.split()[1] for line in sorted(job.finish().out.splitlines())]


def test_workers_are_bound_as_planned(lab):
    require_hwloc()
    planned = re.findall("on CPUs (.*)", plan(lab, BIND)["text"])
    assert bound_to(lab.tpurun(BIND, lab.script(PRINT_CPUS))) == planned


@pytest.mark.parametrize("advice", ["libhwloc15", "libhwloc-dev"])
def test_without_libhwloc_workers_start_unbound_and_are_told_what_to_install(lab, advice):
    require_hwloc()
    env = {"PYTHON_EXEC": sys.executable, "PATH": "/usr/bin:/bin"}
    if advice == "libhwloc15":
        # The loader refuses an empty library as it does a missing one.
        program, env["LD_LIBRARY_PATH"] = TPURUN, Path(lab.script("", "lib/libhwloc.so.15")).parent
    else:
        program = shutil.copy(TPURUN, lab.folder)
    job = lab.spawn(program, *BIND.split(), lab.script(PRINT_CPUS), env=env)
    assert bound_to(job) == [",".join(map(str, sorted(os.sched_getaffinity(0))))] * 2
    assert "--numa-binding is unavailable" in job.err and advice in job.err


def test_a_dry_run_starts_nothing(lab):
    job = lab.tpurun("--dry-run --log-dir logs", PUPPET, "wait").finish()
    assert f"{PUPPET} wait" in job.out and "started" not in job.out and not (lab.folder / "logs").exists()
