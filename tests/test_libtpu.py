"""Every test in Python that needs the real TPU compiler. `make test-libtpu` runs them."""

import contextlib
import math
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launcher.harness import Lab
from pool import BIN
from test_check import check, dump_a_run
from test_cores_users import ragged
from test_forms import SPARSECORE
from test_fusion import modules
from tpu_dist import _native

pytestmark = pytest.mark.libtpu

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


@pytest.mark.timeout(3600)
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


def compiled_to(folder, target, name):
    """The kinds of collective that libtpu makes of one of our own set. `axis 0` is the planner's one axis."""
    chips = math.prod(map(int, target.partition(":")[2].split("x")))
    devices = 2 * chips if target.startswith("tpu7x") else chips
    [case] = [case for case in _native.suite(target, 1, [devices]) if case.name == name]
    (folder / "module.mlir").write_bytes(case.code())
    # Some reshapes of large tensors have taken it minutes.
    done = check(f"--target={target}", "--timeout=60", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return set(re.findall(r"\d+ of \d+ ([a-z]+_[a-z_]+)", done.stdout))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *(
            (target, f"{groups}: large {form}")
            for target, groups in [("v6e:2x2", "world"), ("tpu7x:4x4x4", "world"), ("tpu7x:4x4x4", "axis 0")]
            for form in ("flat reduce_scatter f32", "flat reduce_scatter bf16", "padded reduce_scatter bf16")
        ),
        *(
            (target, f"{groups}: large flat all_gather {dtype}")
            for target in ("v5p:4x4x4", "tpu7x:4x4x4")
            for groups in ("world", "axis 0")
            for dtype in ("f32", "bf16")
        ),
        ("v5p:4x4x4", "world: large matrix reduce_scatter bf16"),
        ("v5p:4x4x4", "axis 0: large matrix reduce_scatter bf16"),
    ],
)
def test_the_forms_stay_native(tmp_path, target, name):
    kinds = compiled_to(tmp_path, target, name)
    assert name.split()[-2] in kinds and "all_reduce" not in kinds, kinds


def test_a_bare_all_gather_is_native_on_one_host_as_its_bits_need(tmp_path):
    assert compiled_to(tmp_path, "v6e:2x2", "world: large flat all_gather bf16") == {"all_gather"}


@pytest.mark.parametrize("target", ["v6e:2x4", "tpu7x:2x2x1"])
def test_the_sparsecore_options_compile_the_forms_and_overlap_a_matmul(tmp_path, target):
    args = [f"--target={target}", *(f"--flag={name}=true" for name in SPARSECORE)]
    (tmp_path / "fused.mlir").write_text(fused())
    assert "(overlapped with compute: 1 of 1 all_reduce)" in check(*args, tmp_path).stdout
    done = check(*args, "--only=large")
    assert done.returncode == 0, done.stdout + done.stderr


def test_modules_dumped_by_a_run_are_compiled_once_each(ranks, tmp_path):
    ranks.run(dump_a_run, str(tmp_path))
    assert len(list(tmp_path.rglob("*.mlir"))) == 8
    assert "accepted 2 of 2" in check("--target=v5e:2x2", tmp_path).stdout
    assert "accepted 0 of 2" in check("--target=v5e:2x4", tmp_path).stdout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64])
def test_libtpu_compiles_the_ragged_all_to_all(ranks, tmp_path, dtype):
    assert ranks.run(ragged, "eager", [[0, 1, 2, 3]], dtype, tmp_path) == [(0, (2, 0))] * 4
    assert [text.count('"ragged_all_to_all"') for text in modules(tmp_path, 0).values()] == [1]
    for slice_name in ("v5e:2x2", "v6e:2x2", "tpu7x:1x2x1") if dtype == torch.bfloat16 else ["v5p:2x2x1"]:
        command = [BIN / "tpu-dist", "check", "--target", slice_name, tmp_path / "rank-0"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr


def test_tpurun_finds_the_package_on_a_tpu_host(tmp_path):
    with contextlib.closing(Lab(tmp_path)) as lab:
        lab.fake_chips("0x006f", 1)
        [worker] = lab.tpurun("", env={"TPU_LIBRARY_PATH": None}).finish().workers(1)
    assert worker["TORCH_TPU_TOPOLOGY"] == "1,1,1" and "TPU_LIBRARY_PATH" not in worker
