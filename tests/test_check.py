"""`tpu-dist check`, and through it every kind of lowering, on the real libtpu."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pool import fresh_world
from tpu_dist import _native

COMMAND = [sys.executable, "-m", "tpu_dist", "check"]

# For each generation: one host, many hosts and two slices, each with the shape of a mesh.
TARGETS = [
    [("v5e:2x4", 1, (2, 4)), ("v5e:4x4", 1, (4, 4)), ("v5e:2x2", 2, (4, 2))],
    [("v5p:2x2x1", 1, (2, 2)), ("v5p:2x2x3", 1, (3, 4)), ("v5p:2x2x1", 2, (2, 4))],
    [("v6e:2x2", 1, (2, 2)), ("v6e:4x4", 1, (2, 8)), ("v6e:2x2", 2, (2, 4))],
    [("tpu7x:2x2x1", 1, (4, 2)), ("tpu7x:2x2x2", 1, (4, 4)), ("tpu7x:2x2x1", 2, (4, 4))],
]

MATRIX = "tensor<2048x2048xbf16>"
FUSED = f"""
func.func public @main(%x: {MATRIX} ATTRIBUTES, %y: {MATRIX}) -> ({MATRIX}, {MATRIX}) {{
  %sum = "stablehlo.all_reduce"(%x) ({{
  ^bb0(%a: tensor<bf16>, %b: tensor<bf16>):
    %c = stablehlo.add %a, %b : tensor<bf16>
    stablehlo.return %c : tensor<bf16>
  }}) {{channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>, use_global_device_ids,
       replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7]]> : tensor<1x8xi64>}} : ({MATRIX}) -> {MATRIX}
  %product = stablehlo.dot OPERAND, %y : ({MATRIX}, {MATRIX}) -> {MATRIX}
  return %sum, %product : {MATRIX}, {MATRIX}
}}"""


def fused(operand="%y", attributes=""):
    return FUSED.replace("OPERAND", operand).replace("ATTRIBUTES", attributes)


def check(*args):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=900)


def share(target, slices, shape, turn):
    """The modules for one target: every operation, in one of four variants that `turn` rotates.

    A variant is single or coalesced, on the world or on subgroups. TPU_DIST_TEST_ALL=1 takes them all.
    """
    names = [case.name for case in _native.suite(target, slices, shape)]
    if os.environ.get("TPU_DIST_TEST_ALL"):
        return names
    operations = dict.fromkeys(name.split(": ")[1].split(", ")[0] for name in names)
    chosen = []
    for step, operation in enumerate(operations, turn):
        groups = f"axis {step // 4 % 2}" if step & 1 else "world"
        stem = f"{groups}: {operation}"
        chosen += [stem, f"{stem}, scalar", f"{stem}, {'coalesced' if step & 2 else 'single'}"]
    return [name for name in names if name in chosen]


def test_libtpu_accepts_every_kind_of_lowering():
    jobs = [
        (layout, target, share(*target, generation + layout))
        for generation, targets in enumerate(TARGETS)
        for layout, target in enumerate(targets)
    ]
    variants = {case.name.replace("axis 1", "axis 0") for case in _native.suite("v5e:2x2", 1, (2, 2))}
    for layout in range(3):
        taken = {name.replace("axis 1", "axis 0") for at, _, names in jobs if at == layout for name in names}
        assert taken == variants

    def compile_all(job):
        _, (target, slices, shape), names = job
        only = [f"--only={name}" for name in names]
        done = check("--target", target, "--slices", slices, "--shape", shape, *only)
        assert f"accepted {len(names)} of {len(names)} " in done.stdout, done.stdout + done.stderr

    # The slowest go first.
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 6)) as threads:
        list(threads.map(compile_all, reversed(jobs)))


@pytest.mark.parametrize("target", ["v4-16", "v5p:4x4x8_twisted", "v6e:16x16"])
def test_megacore_twisted_and_wrapped_slices_compile(target):
    done = check("--target", target, "--only=barrier")
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_refusal_has_its_reason_and_an_abort_does_not_end_the_check(tmp_path):
    (tmp_path / "1-aborts.mlir").write_text(fused(attributes='{mhlo.sharding = "{manual}"}'))
    (tmp_path / "2-half.mlir").write_text(fused().replace(", 4, 5, 6, 7", "").replace("1x8x", "1x4x"))
    (tmp_path / "3-\x1bjunk.mlir").write_bytes(b"\xff\x00junk")
    (tmp_path / "4-good.mlir").write_text(fused())
    done = check("--target=v5e:2x4", tmp_path)
    verdicts = [line.split()[:2] for line in done.stdout.splitlines() if line.startswith("[")]
    assert verdicts == [["[1/4]", "aborted"], ["[2/4]", "refused"], ["[3/4]", "refused"], ["[4/4]", "ok"]]
    assert "Check failed: hloSharding" in done.stdout and "replica groups should contain 8" in done.stdout
    assert done.returncode == 1 and "accepted 1 of 4" in done.stdout and "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("args", "operand", "overlapped"),
    [
        (["--target=tpu7x:2x2x1"], "%y", 1),
        (["--target=tpu7x:2x2x1"], "%sum", 0),
        (["--target=v6e:2x4"], "%y", 0),
        (
            ["--target=v6e:2x4", "--flag=xla_tpu_enable_sparse_core_collective_offload_all_reduce=true"],
            "%y",
            1,
        ),
    ],
)
def test_it_says_whether_a_collective_overlaps_a_matmul(tmp_path, args, operand, overlapped):
    (tmp_path / "fused.mlir").write_text(fused(operand))
    assert f"(overlapped with compute: {overlapped} of 1 all_reduce)" in check(*args, tmp_path).stdout


def test_a_compile_that_outlasts_its_deadline_is_stopped():
    done = check("--target=v5e:2x2", "--only=all_reduce avg", "--timeout=0.001")
    assert done.returncode == 1 and done.stdout.count("] timeout ") == 2


def test_an_interrupt_ends_the_check_and_its_child():
    with subprocess.Popen([*COMMAND, "--target=v5e:2x2"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "ok" in process.stdout.readline()
            (child,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            assert b"TPU_SKIP_MDS_QUERY=1" in Path(f"/proc/{child}/environ").read_bytes()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert not Path(f"/proc/{child}").exists()


def dump_a_run(folder):
    import torch
    import torch.distributed as dist

    with fresh_world(TPU_DIST_DUMP=folder, TPU_DIST_SUBGROUPS="lockstep"):
        pair, _ = dist.new_subgroups(2)
        dist.all_reduce(torch.ones(7, 11, device="tpu"), group=pair)
        dist.broadcast(torch.ones(13, device="tpu"), 1)


def test_modules_dumped_by_a_run_are_compiled_once_each(ranks, tmp_path):
    ranks.run(dump_a_run, str(tmp_path))
    assert len(list(tmp_path.rglob("*.mlir"))) == 8
    assert "accepted 2 of 2" in check("--target=v5e:2x2", tmp_path).stdout
    assert "accepted 0 of 2" in check("--target=v5e:2x4", tmp_path).stdout


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["--target=v9:2x2"], "unknown slice"),
        (["--target=8t:4x4x4"], "it knows v4, v5e, v5p, v6e and tpu7x only"),
        (["--shape=3,2"], "shapes that fit"),
        (["--only=nothing"], "no module's name"),
        (["--flag=plain"], "NAME=VALUE"),
        (["--timeout=nan"], "positive number"),
        (["--libtpu=/no/such/libtpu.so"], "cannot load the PJRT plugin /no/such/libtpu.so"),
        (["/no/such.mlir"], "is not a file or a folder"),
        ([Path(__file__).parent], "holds no .mlir files"),
    ],
)
def test_bad_arguments_get_one_line(args, reason):
    done = check("--target=v5e:2x2", *args)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert reason in done.stderr
