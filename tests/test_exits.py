"""A rank that fails leaves at once, and one that ends well waits for its calls without a word.

Run as a script, this is one rank. Rank 1 stays until rank 0 has gone, so a rank 0 that waits hangs the job.
"""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from pool import run_job

CPU_ONLY = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def unmatched(ending, device):
    x = torch.ones(2).to(device)
    dist.all_reduce(x)
    x.cpu()
    if dist.get_rank() == 1:
        time.sleep(600)
    dist.all_reduce(x, async_op=True)
    globals()["log"] = open(os.environ["LOG"], "w")  # noqa: SIM115
    globals()["log"].write("kept")
    exec(ending, globals(), names := {})
    return names["code"]


FINALLY = "try: sys.exit(3)\nfinally: dist.destroy_process_group()"


@pytest.mark.parametrize(
    ("ending", "device", "code"),
    [
        ("sys.exit(3)", "cpu", 3),
        ("raise SystemExit('no data')", "cpu", 1),
        (FINALLY, "cpu", 3),
        ("import atexit; atexit.register(dist.destroy_process_group); sys.exit(3)", "cpu", 3),
        ("code = 3", "tpu", 3),
        (FINALLY, "tpu", 3),
        ("raise KeyboardInterrupt", "tpu", 130),
    ],
)
def test_a_failing_rank_does_not_wait_for_an_unmatched_call(tmp_path, ending, device, code):
    flags, env = (
        (["--virtual", "v5p:1x2x1"], {}) if device == "tpu" else (["--nproc-per-node", "2"], CPU_ONLY)
    )
    env = {**env, "LOG": str(tmp_path / "log")}
    ended, output = run_job(*flags, __file__, "unmatched", ending, device, env=env, timeout=60)
    assert (tmp_path / "log").read_text() == "kept", output
    assert ended == code and "waits for calls" not in output, output


def late_partner(ending):
    x = torch.tensor([dist.get_rank() + 1.0])
    dist.barrier()
    if dist.get_rank() == 0:
        dist.all_reduce(x, async_op=True)
        return exec(ending)
    # A rank that was failing would give it one second.
    time.sleep(2.5)
    dist.all_reduce(x)
    print(f"sum={x.item():.0f}")


def test_an_exit_with_code_0_waits_for_its_calls_even_after_one_that_was_caught():
    ending = "try: sys.exit(1)\nexcept SystemExit as error: assert error.code == 1\nsys.exit(0)"
    code, output = run_job(
        "--nproc-per-node", "2", __file__, "late_partner", ending, env=CPU_ONLY, timeout=60
    )
    assert code == 0 and "sum=3" in output, output


def main():
    dist.init_process_group("tpu_dist")
    return globals()[sys.argv[1]](*sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
