"""Faults that end a rank, or leave its device unusable."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import tpu_dist
from pool import fresh_world, own_shared_memory, run_job
from test_faults import doomed_world

JOBS = Path(__file__).with_name("jobs.py")
CPU_ONLY = {"BACKEND": "tpu_dist", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def failed_job(name, **env):
    code, output = run_job("--virtual", "v5p:1x2x1", JOBS, name, env=env, timeout=100)
    assert code != 0, output
    return output


@pytest.mark.parametrize("count", ["5", pytest.param("15", marks=pytest.mark.long)])
def test_random_faults_name_the_right_rank(count):
    command = [sys.executable, Path(__file__).with_name("faults.py"), "--seed", "1", "--faults", count]
    done = subprocess.run([*own_shared_memory("64m"), *command], capture_output=True, text=True, timeout=300)
    assert f"{count} faults, all named" in done.stdout, done.stderr


def test_a_killed_root_is_named_on_the_device_route_and_tpurun_prints_the_diagnosis():
    output = failed_job("killed_on_device")
    assert re.search(r"PeerLostError: all_reduce #2 .* rank 0 was killed", output), output
    assert "No record from rank 0" in output


@pytest.mark.parametrize("calls", ["1", "60"])
def test_no_later_launch_pairs_with_a_region_that_one_rank_could_not_launch(calls):
    output = failed_job("refused_on_one_rank", CALLS=calls)
    assert re.search(r"failed on rank 0: .*(has bounded|specialize custom kernel)", output), output
    assert "a result:" not in output, output


def test_a_mismatch_of_known_signatures_is_found_without_the_devices_help():
    output = failed_job("late_mismatch", TPU_DIST_VIRTUAL_CHECK="off")
    tables = re.findall(r"all_reduce #3 .*\n.*rank 0  all_reduce sum.*\n.*rank 1  all_reduce max", output)
    assert len(tables) == 1 and "CollectiveMismatchError: all_reduce #3" in output, output
    assert "undefined from call #3" in output and "The ranks diverged at call #3" in output


def test_a_mismatch_in_the_last_call_fails_the_job():
    assert "undefined from call #3" in failed_job("last_call_differs", TPU_DIST_VIRTUAL_CHECK="off")


def test_a_launch_with_no_partner_cannot_pair_with_the_next_groups():
    output = failed_job("orphan")
    assert re.search(r"out of step: .* rank 1 launched a collective", output) and "sum=" not in output, output


def test_a_rank_that_is_stuck_in_the_runtime_says_why_and_exits():
    output = failed_job("stuck")
    assert re.search(r"CollectiveTimeoutError: all_reduce #2 .* rank 1 never arrived", output), output
    assert "The device of rank 0 is stuck" in output


def test_recompiling_alone_under_compile_suggests_dispatch():
    output = failed_job("recompiles_alone", TPU_DIST_HANDSHAKE="compile")
    assert re.search(r"rank 0  graph .*\n.*rank 1  all_reduce", output), output
    assert "set TPU_DIST_HANDSHAKE=dispatch" in output


def test_the_virtual_slice_reports_a_broken_eager_promise_by_rank():
    assert re.search(
        r"launched different modules.*\n.*rank 0: module.*\n.*rank 1: module", failed_job("broken_promise")
    )


@pytest.mark.parametrize(
    ("signal_name", "heartbeat", "fate"),
    [("SIGSTOP", "3", "are paused, not dead, but"), ("SIGKILL", "300", "were killed, crashed, or")],
)
def test_a_silent_host_is_lost_with_all_its_ranks(tmp_path, signal_name, heartbeat, fate):
    # Ranks in different process namespaces cannot see each other's processes, like ranks on different hosts.
    apart = [
        "unshare",
        "--map-root-user",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        'RANK=1 "$@" & RANK=2 "$@"; wait',
        "sh",
    ]
    if subprocess.run([*apart, "true"], capture_output=True).returncode and not os.environ.get("CI"):
        pytest.skip("this user cannot make a process namespace")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "3",
        "SIGNAL": signal_name,
        "BACKEND": "tpu_dist",
    }
    env |= {
        "TPU_DIST_HEARTBEAT_TIMEOUT": heartbeat,
        "TPU_DIST_FLIGHT_DIR": str(tmp_path),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
    command = [sys.executable, JOBS, "another_host_falls_silent"]
    frozen = subprocess.Popen([*apart, *command], env=env)
    try:
        done = subprocess.run(command, env=env | {"RANK": "0"}, capture_output=True, text=True, timeout=90)
    finally:
        frozen.kill()
        frozen.wait()
    assert re.search(
        rf"PeerLostError: barrier #2 .* ranks 1,2 {fate} can no longer be reached", done.stderr
    ), done.stderr


def interrupted(folder, device):
    with doomed_world(folder) as rank:
        x = torch.ones(1, device=device)
        if rank == 0:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                dist.all_reduce(x)
        elif rank == 1:
            with pytest.raises(tpu_dist.PeerLostError, match="rank 0 was interrupted"):
                dist.all_reduce(x)


def test_ctrl_c_interrupts_a_wait(ranks, tmp_path, device):
    ranks.run(interrupted, tmp_path, device)


def cleans_up_in_a_handler(folder):
    with doomed_world(folder) as rank:
        group = dist.new_group([0, 1])
        if rank == 0:
            previous = signal.signal(signal.SIGUSR1, lambda *_: dist.destroy_process_group(group))
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            # torch's logger of errors then raises one of its own, since it no longer knows the group.
            with pytest.raises(ValueError) as caught:
                dist.all_reduce(torch.ones(1), group=group)
            assert "was destroyed" in str(caught.value.__context__)
            signal.signal(signal.SIGUSR1, previous)


def test_a_signal_handler_may_destroy_the_group_that_its_thread_waits_in(ranks, tmp_path):
    ranks.run(cleans_up_in_a_handler, tmp_path, timeout=60)


def polls_for_a_rank_that_left(folder):
    with fresh_world(TPU_DIST_FLIGHT_DIR=str(folder)) as rank:
        work = dist.irecv(torch.ones(1), 1) if rank == 0 else None
        dist.barrier()
        while work and not work.is_completed():
            time.sleep(0.01)
        assert rank or isinstance(work.exception(), tpu_dist.PeerLostError)


def test_polling_a_receive_notices_that_its_sender_has_gone(ranks, tmp_path):
    ranks.run(polls_for_a_rank_that_left, tmp_path, timeout=60)


def test_a_survivor_names_the_rank_that_left_first():
    _, output = run_job("--nproc-per-node", "3", JOBS, "chain_of_departures", env=CPU_ONLY, timeout=100)
    for rank in range(2):
        assert re.search(rf"rank {rank} has a PeerLostError for \(2,\): .*rank 2 left", output), output


def test_a_message_that_died_with_its_sender_does_not_hold_up_the_end():
    code, output = run_job(
        "--nproc-per-node", "2", JOBS, "receives_from_a_rank_that_has_gone", env=CPU_ONLY, timeout=100
    )
    assert code == 0, output


def test_ending_a_stuck_process_can_be_switched_off():
    env = {"TPU_DIST_STUCK_EXIT": "off"}
    _, output = run_job("--virtual", "v5p:1x2x1", JOBS, "stuck_for_a_while", env=env, timeout=100)
    assert output.count("read 4") == 2 and "is stuck" not in output, output


def test_unequal_splits_beside_a_rank_that_gave_none_say_what_to_do():
    output = failed_job("uneven_beside_no_sizes", TPU_DIST_SUBGROUPS="lockstep")
    assert "Give the split sizes on every rank" in output, output


@pytest.mark.parametrize(
    ("job", "flags", "sums"),
    [
        ("at_exit", ["--virtual", "v5p:1x2x1"], 2),
        ("at_exit", ["--nproc-per-node", "2"], 2),
        ("ends_with_a_call_pending", ["--nproc-per-node", "2"], 1),
    ],
)
def test_exiting_waits_for_the_users_handlers_and_for_pending_calls(job, flags, sums):
    code, output = run_job(*flags, JOBS, job, env={} if "--virtual" in flags else CPU_ONLY, timeout=100)
    assert (code, output.count("sum=3")) == (0, sums) and "Traceback" not in output, output
