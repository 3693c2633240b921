"""Chips from a fake sysfs tree, and platforms from fake variables and a metadata server on loopback."""

import http.server
import os
import re
import socket
import threading

import pytest

from .harness import PUPPET, TOKEN, column, free_port

V4, V5P, V5E, V6E, TPU7X = "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"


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
    ],
)
def test_a_tpu_host_needs_no_flags(lab, device, count, flags, workers, topology):
    lab.fake_chips("0x0042", 1)  # Google's network card
    lab.fake_chips(device, count + 1)[0].unlink()  # and a chip that this container was not given
    seen = lab.tpurun(flags, env={"MEGASCALE_SLICE_ID": 3}).finish().workers(workers)
    has(
        seen[0],
        WORLD_SIZE=str(workers),
        TORCH_TPU_TOPOLOGY=topology,
        TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses(["127.0.0.1"], workers),
        MEGASCALE_SLICE_ID=None,
        TPU_LIBRARY_PATH=None,
    )
    assert len({worker["TORCH_TPU_XPROF_SESSION_ID"] for worker in seen}) == 1


def test_v4_chips_are_found_under_their_own_driver(lab):
    lab.fake_chips(V4, 1)[0].unlink()
    lab.script("", "root/sys/bus/pci/devices/0000:00:00.0/accel/accel0/dev")
    lab.script("", "root/dev/accel0")
    has(plan(lab), TORCH_TPU_TOPOLOGY="1,1,1")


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
            self.send_response(403 if self.headers["Metadata-Flavor"] != "Google" else 200 if value else 404)
            self.end_headers()
            self.wfile.write((value or "").encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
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


def test_metadata_is_asked_only_on_a_tpu_host(lab, metadata):
    plan(lab, **metadata.env)
    lab.fake_chips(V5P, 4)
    plan(lab, "--no-tpu", **metadata.env)
    plan(lab, "--virtual v5e:2x2", **metadata.env, **lab.fake_virtual_slice())
    plan(lab, **metadata.env | {"TPU_SKIP_MDS_QUERY": 1})
    assert metadata.asked == []
    plan(lab, **metadata.env)
    assert metadata.asked


def test_broken_metadata_leaves_a_job_of_one_host_and_a_note(lab, metadata):
    lab.fake_chips(V5P, 4)
    metadata.attributes["tpu-env"] = "x" * (2**20 + 1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        silent = metadata.env | {"GCE_METADATA_IP": f"127.0.0.1:{mute.getsockname()[1]}"}
        for env, words in (metadata.env, "larger than"), (silent, "no answer within 2 s"):
            seen = plan(lab, **env)
            assert seen["WORLD_SIZE"] == "4" and words in seen["notes"]


def has_hwloc(lab):
    return "built without libhwloc" not in plan(lab, "--numa-binding node")["notes"]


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
    if not has_hwloc(lab):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("tpurun lacks the feature hwloc")
    lab.fake_chips(V5P, 4, numa_nodes=[3, 3, 0, 1])
    text = plan(lab, f"--numa-binding {mode}", HWLOC_SYNTHETIC="package:2 numa:2 l3:2 core:2 pu:2")["text"]
    assert re.findall("on CPUs (.*)", text) == [",".join(map(str, each)) for each in cpus]


def test_workers_are_bound_as_planned_or_told_that_they_are_not(lab):
    flags = "--numa-binding exclusive --nproc-per-node 2"
    script = lab.script("import os; print(*sorted(os.sched_getaffinity(0)), sep=',')")
    job = lab.tpurun(flags, script).finish()
    bound = [line.split()[1] for line in sorted(job.out.splitlines())]
    if has_hwloc(lab):
        assert bound == re.findall("on CPUs (.*)", plan(lab, flags)["text"])
    else:
        assert "--numa-binding is unavailable" in job.err
        assert bound == [",".join(map(str, sorted(os.sched_getaffinity(0))))] * 2


def test_a_dry_run_starts_nothing(lab):
    job = lab.tpurun("--dry-run --log-dir logs", PUPPET, "wait").finish()
    assert f"{PUPPET} wait" in job.out and "started" not in job.out and not (lab.folder / "logs").exists()
