"""Who gets a signal, and what an announced stop costs."""

import os
import signal
import sys

import pytest

from .harness import SPEAKER, alive, all_gone, by_rank, column, events
from .test_rendezvous import Job

# It says whether its helper has lived through its save.
SAVER = """
    import os, signal, subprocess, sys, time
    helper = subprocess.Popen(["sleep", "600"])
    def save(*_):
        time.sleep(0.5)
        print("saved", helper.poll() is None and os.path.exists("scratch"))
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
    open("scratch", "w").close()
    print("ready", helper.pid)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    "wrapper",
    [
        "exec RUN",
        "RUN; true",
        "bash -c 'RUN; true' 2>&1 | tee log",
        "exec > >(tee log); RUN; true",
        "yes | RUN",
        "trap 'rm scratch' EXIT; RUN; true",
        "trap 'echo trapped' TERM; RUN; true",
        "trap 'echo trapped' TERM; trap 'rm scratch' EXIT; RUN; true",
        "trap 'echo trapped' TERM; RUN & wait; wait",
    ],
)
def test_a_script_saves_in_peace_behind_any_wrapper(lab, wrapper):
    script = lab.script(wrapper.replace("RUN", f"{sys.executable} -u {lab.script(SAVER)}"), "run.sh")
    job = lab.tpurun("--no-python --shutdown-timeout 600", "bash", script)
    [helper] = job.expect(r"ready (\d+)")
    job.popen.terminate()
    assert "saved True" in job.finish(143).out and not alive(helper)
    assert ("trapped" in job.out) == ("trapped" in wrapper)
    assert job.err.endswith("was stopped by SIGTERM; every rank finished by itself\n")


@pytest.mark.parametrize("wrapper", ["RUN | cat", "trap 'kill -USR1 $!' USR1; RUN & wait; wait"])
def test_a_warning_reaches_a_wrapped_script_once(lab, wrapper):
    script = lab.script(wrapper.replace("RUN", f"{sys.executable} -u {lab.script(SAVER)}"), "run.sh")
    job = lab.tpurun("--no-python", "bash", script)
    job.expect("ready")
    job.popen.send_signal(signal.SIGUSR1)
    job.expect("warned")
    job.popen.terminate()
    assert job.finish(143).out.count("warned") == job.out.count("saved True") == 1


def test_a_shell_whose_only_child_reads_its_output_gets_the_signal(lab):
    script = "exec > >(cat); trap 'echo trapped' EXIT; echo ready; while :; do :; done"
    job = lab.tpurun("--no-python --shutdown-timeout 600", "bash", "-c", script)
    job.expect("ready")
    job.popen.terminate()
    assert "trapped" in job.finish(143).out


def test_the_rank_is_found_behind_a_wrapper_that_is_no_shell(lab):
    wrapper = lab.script(
        "import subprocess, sys; print('then', subprocess.call([sys.executable, *sys.argv[1:]]))"
    )
    job = lab.tpurun("", wrapper, "-u", SPEAKER, "wait")
    lab.tell(job.workers(1)[0], "take_notice(); time.sleep(0.3); print('known')")
    job.expect("known")
    job.popen.terminate()
    assert job.finish(143).out.endswith("saved\n[rank0]: then 0\n")


def test_real_ranks_keep_their_loaders_until_they_have_saved(lab):
    script = lab.script("""
        import signal, time
        import torch, torch.distributed as dist, tpu_dist
        dist.init_process_group("tpu_dist")
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        for step, _ in enumerate(torch.utils.data.DataLoader(range(100000), num_workers=1)):
            time.sleep(0.02)
            dist.all_reduce(votes := torch.tensor([float(len(stop))]))
            if votes.item() and step % 20 == 0:
                print("saved", step)
                break
            if step == 3:
                print("running")
        dist.destroy_process_group()
    """)
    job = lab.tpurun("--nproc-per-node 2", script)
    job.expect("running", 2)
    job.popen.terminate()
    first, second = job.finish(143).expect(r"saved (\d+)", 2)
    assert first == second and "every rank finished by itself" in job.err


def two_hosts(lab, flags):
    job = Job(lab, f"{flags} --shutdown-timeout 60 --log-dir logs", program=SPEAKER)
    hosts = [job.host(), job.host()]
    return job, hosts, [host.workers(1)[0] for host in hosts]


@pytest.mark.parametrize("noticed", [0, 1])
def test_one_hosts_notice_gives_all_the_time_to_save(lab, noticed):
    _, hosts, workers = two_hosts(lab, "--nnodes 2")
    store = "socket.create_connection((os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']), 30)"
    lab.tell(workers[noticed], "take_notice()")
    lab.tell(workers[1 - noticed], f"take_notice(lambda: (wait_for('disk'), {store}))")
    assert all(host.expect("armed") for host in hosts)
    hosts[noticed].popen.terminate()
    hosts[1 - noticed].expect("awaiting disk")
    all_gone([workers[noticed]["pid"]])
    (lab.folder / "disk").touch()
    for host in hosts:
        assert "saved" in host.finish(143).out and "dump_after_fault" not in host.out
        assert host.err.endswith("; every rank finished by itself (the job stopped on notice at step 7)\n")
        assert [event["event"] for event in events(host)] == ["start", "preemption", "stopped", "end"]


def test_real_ranks_of_two_hosts_stop_at_one_step_and_the_rest_go_on(lab):
    script = lab.script("""
        import time, torch, torch.distributed as dist, tpu_dist
        dist.init_process_group("tpu_dist")
        step = 0
        while dist.get_world_size() > 1 and not tpu_dist.should_stop():
            dist.all_reduce(torch.ones(2))
            time.sleep(0.01)
            if (step := step + 1) == 3:
                print("running")
        dist.barrier()
        print("saved", step, "of", dist.get_world_size())
        dist.destroy_process_group()
    """)
    job = Job(lab, "--nnodes 1:2 --shutdown-timeout 60", conf="last_call_timeout=600", program=script)
    first, second = job.host(), job.host()
    first.expect("running"), second.expect("running")
    second.popen.terminate()
    [step] = second.finish(143).expect(r"saved (\d+) of 2")
    assert first.finish().expect("saved (.*)") == [f"{step} of 2", "0 of 1"]
    for host in first, second:
        assert f"finished by itself (the job stopped on notice at step {int(step) + 1})" in host.err
        assert "training took" in host.err


def test_the_summary_names_the_killed_ranks_of_all_hosts(lab):
    job = Job(lab, "--nnodes 2 --nproc-per-node 2 --shutdown-timeout 3", program=SPEAKER)
    hosts = [job.host(), job.host()]
    workers = by_rank(hosts[0].workers(2) + hosts[1].workers(2))
    lab.tell(workers[0], "take_notice(lambda: time.sleep(600))")
    lab.tell(workers[2], "take_notice()")
    lab.tell(workers[3], "take_notice(lambda: 1 / 0)")
    hosts[0].expect("armed"), hosts[1].expect("armed", 2)
    hosts[1].popen.terminate()
    for host in hosts:
        host.finish(143).expect("; rank 0 was killed, and rank 1 was killed by the signal, and rank 3 failed")
        host.expect("rank 0:\n +in the loader")


@pytest.mark.parametrize("flags", ["--nnodes 1:2", "--nnodes 1:2 --max-lost-workers 1"])
def test_the_hosts_that_remain_go_on_with_no_restart_to_spend(lab, flags):
    _, (first, second), workers = two_hosts(lab, flags)
    for host, worker in zip((first, second), workers, strict=True):
        lab.tell(worker, "take_notice(); time.sleep(0.3); print('known')")
        host.expect("known")
    second.popen.terminate()
    assert "every rank finished by itself" in second.finish(143).err
    assert column(first.workers(2), "WORLD_SIZE") == ["2", "1"]
    assert column(first.workers(2), "TORCHELASTIC_RESTART_COUNT") == ["0", "0"]
    lab.release()
    assert "going on with no restart spent" in first.finish().err and "saved" in first.out


def test_a_job_with_restarts_waits_for_a_replacement(lab):
    job, (first, second), _ = two_hosts(lab, "--nnodes 2 --max-restarts 1")
    second.popen.terminate()
    second.finish(143)
    assert job.host().workers(1)[0]["TORCHELASTIC_RESTART_COUNT"] == "0"
    lab.release()
    assert first.finish().out.count("started") == 2


@pytest.mark.parametrize("target", ["tpurun", "the rank"])
def test_ranks_that_stop_on_a_notice_of_their_own_end_the_job_well(lab, target):
    job = lab.tpurun("--max-restarts 1 --log-dir logs", SPEAKER, "wait")
    [worker] = job.workers(1)
    lab.tell(worker, "take_notice()")
    job.expect("armed")
    os.kill(job.pid, signal.SIGUSR1) if target == "tpurun" else os.kill(worker["pid"], signal.SIGTERM)
    assert job.finish().err.endswith("the job stopped on notice at step 7; every rank finished by itself\n")
    assert [event["step"] for event in events(job, "stopped")] == [7] and job.out.count("started") == 1


def test_an_exit_after_slurms_warning_spends_no_restart_and_lets_the_others_save(lab):
    job = lab.tpurun("--nproc-per-node 2", SPEAKER, "wait")
    quick, slow = by_rank(job.workers(2))
    lab.tell(quick, "take_notice(code=99)")
    lab.tell(slow, "take_notice(); signal.signal(signal.SIGUSR1, signal.SIG_IGN); print('deaf')")
    job.expect("armed", 2), job.expect("deaf")
    job.popen.send_signal(signal.SIGUSR1)
    assert column(job.workers(4), "TORCHELASTIC_RESTART_COUNT") == ["0"] * 4
    lab.release()
    assert job.finish().out.count("saved") == 2 and "dump_after_fault" not in job.out
