"""Who gets a signal, and what an announced stop costs."""

import os
import signal
import sys
import time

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
        "exec timeout 7d RUN",
        "timeout 7d RUN | tee log",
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


# It writes more than a pipe holds as it saves.
TALKER = """
    import signal, sys, time
    def save(*_):
        print(("x" * 99 + "\\n") * 1000 + "saved")
        open("saved", "w").close()
        if sys.argv[1:]:
            raise OSError(28, "No space left on device")
        sys.exit()
    for number in signal.SIGTERM, signal.SIGQUIT:
        signal.signal(number, save)
    print("ready", file=sys.stderr)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("shell", "wrapper", "number"),
    [
        ("bash", "RUN && touch done", signal.SIGTERM),
        ("bash", "RUN && touch done", signal.SIGQUIT),
        ("sh", "set -e; RUN; touch done", signal.SIGTERM),
        ("bash", "(RUN && touch done) | cat; touch done", signal.SIGTERM),
        ("bash", "timeout 7d sh -c 'RUN; touch done'; touch done", signal.SIGTERM),
        ("bash", "out=$(RUN | cat); touch done", signal.SIGTERM),
        ("bash", "while read -r line; do echo $line; done < <(RUN); touch done", signal.SIGTERM),
        ("bash", "trap 'echo bye' EXIT; while read -r line; do :; done < <(RUN); touch done", signal.SIGTERM),
    ],
)
def test_a_shell_neither_blocks_a_save_nor_goes_on_after_it(lab, shell, wrapper, number):
    script = lab.script(wrapper.replace("RUN", f"{sys.executable} -u {lab.script(TALKER)}"), "run.sh")
    job = lab.tpurun("--no-python --shutdown-timeout 600", shell, script)
    job.expect("ready")
    job.popen.send_signal(number)
    assert job.finish(128 + number).err.endswith("; every rank finished by itself\n")
    assert (lab.folder / "saved").exists() and not (lab.folder / "done").exists()
    assert ("bye" in job.out) == ("bye" in wrapper)


@pytest.mark.parametrize("wrapper", ["exec RUN", "RUN; true", "timeout 7d RUN; true"])
def test_the_summary_has_the_exception_of_a_save(lab, wrapper):
    script = wrapper.replace("RUN", f"{sys.executable} -u {lab.script(TALKER)} fail")
    job = lab.tpurun("--no-python --log-dir logs", "bash", "-c", script)
    job.expect("ready")
    job.popen.terminate()
    message = "OSError: [Errno 28] No space left on device"
    assert f"rank 0 failed; rank 0 raised {message}\n" in job.finish(143).err
    assert events(job, "stopped")[0]["raised"] == [{"rank": 0, "message": message}]


def test_the_child_of_a_parent_that_only_waits_gets_the_signal_within_the_grace(lab):
    parent = """
        import signal, subprocess, sys
        signal.signal(signal.SIGTERM, lambda *_: None)
        sys.exit(subprocess.call([sys.executable, "-u", sys.argv[1]]))
    """
    job = lab.tpurun("--shutdown-timeout 9", lab.script(parent, "parent.py"), lab.script(TALKER))
    job.expect("ready")
    signalled = time.time()
    job.popen.terminate()
    assert "saved" in job.finish(143).out and (lab.folder / "saved").stat().st_mtime > signalled + 5


def test_a_hangup_is_a_notice_to_ranks_that_take_one(lab):
    job = lab.tpurun("", SPEAKER, "wait")
    lab.tell(job.workers(1)[0], "take_notice(); time.sleep(0.3); print('known')")
    job.expect("known")
    job.popen.send_signal(signal.SIGHUP)
    assert "saved" in job.finish(129).out and "every rank finished by itself" in job.err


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


def test_a_job_with_no_restarts_ends_if_a_worker_dies_of_slurms_warning(lab):
    job = lab.tpurun("", SPEAKER, "wait")
    job.workers(1)
    job.popen.send_signal(signal.SIGUSR1)
    assert job.finish(128 + signal.SIGUSR1).out.count("started") == 1


def test_an_exit_after_slurms_warning_spends_no_restart_and_lets_the_others_save(lab):
    job = lab.tpurun("--nproc-per-node 2 --max-restarts 1", SPEAKER, "wait")
    quick, slow = by_rank(job.workers(2))
    lab.tell(quick, "take_notice(code=99)")
    lab.tell(slow, "take_notice(); signal.signal(signal.SIGUSR1, signal.SIG_IGN); print('deaf')")
    job.expect("armed", 2), job.expect("deaf")
    job.popen.send_signal(signal.SIGUSR1)
    assert column(job.workers(4), "TORCHELASTIC_RESTART_COUNT") == ["0"] * 4
    lab.release()
    assert job.finish().out.count("saved") == 2 and "dump_after_fault" not in job.out


@pytest.mark.parametrize("code", [0, 99])
def test_a_warning_at_the_start_is_kept_until_ranks_have_stopped_on_it(lab, code):
    job = lab.tpurun("--max-restarts 1", SPEAKER, "wait")
    job.workers(1)
    job.popen.send_signal(signal.SIGUSR1)
    lab.tell(job.workers(2)[1], f"take_notice(code={code})")
    job.expect("saved")
    if code:
        lab.tell(job.workers(3)[2], "take_notice(); time.sleep(1); sys.exit()")
    assert job.finish().out.count("saved") == 1 and "restart 1 of" not in job.err


def test_a_warning_between_two_attempts_is_kept(lab):
    job = lab.tpurun("--max-restarts 3", SPEAKER, "wait")
    for attempt in range(3):
        lab.tell(job.workers(attempt + 1)[attempt], "sys.exit(3)")
    job.expect("backing off for 2 s")
    job.popen.send_signal(signal.SIGUSR1)
    lab.tell(job.workers(4)[3], "take_notice()")
    assert "stopped on notice at step 7" in job.finish().err


def test_a_bug_after_a_warning_that_the_script_handles_itself_spends_a_restart(lab):
    job = lab.tpurun("--max-restarts 1", SPEAKER, "wait")
    for attempt in range(2):
        order = "step(); signal.signal(signal.SIGUSR1, lambda *_: 1 / 0); print('armed')"
        lab.tell(job.workers(attempt + 1)[attempt], order)
        job.expect("armed", attempt + 1)
        job.popen.send_signal(signal.SIGUSR1)
    assert "has used its 1 restart" in job.finish(1).err


@pytest.mark.parametrize(("code", "restarts"), [(143, 1), (99, 1), (143, 0)])
def test_an_exit_after_a_ranks_own_notice_spends_no_restart(lab, code, restarts):
    job = lab.tpurun(f"--max-restarts {restarts}", SPEAKER, "wait")
    [worker] = job.workers(1)
    lab.tell(worker, f"take_notice(code={code})")
    job.expect("armed")
    os.kill(worker["pid"], signal.SIGTERM)
    if restarts:
        assert job.workers(2)[1]["TORCHELASTIC_RESTART_COUNT"] == "0"
        lab.release()
    assert f"exited with code {code} after a notice" in job.finish(0 if restarts else code).err


@pytest.mark.parametrize("flags", ["", "--max-lost-workers 1"])
def test_an_exception_in_the_save_is_a_failure_that_spends_a_restart(lab, flags):
    job = lab.tpurun(f"--nproc-per-node 2 --max-restarts 1 {flags}", SPEAKER, "wait")
    for started in 2, 4:
        failing, other = job.workers(started)[-2:]
        lab.tell(failing, "step(); take_notice(lambda: 1 / 0)")
        lab.tell(other, "take_notice()")
        job.expect("armed", started)
        os.kill(failing["pid"], signal.SIGUSR1)
    assert "has used its 1 restart" in job.finish(1).err and job.out.count("saved") == 2
