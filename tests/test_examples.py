"""Each example, at a small size."""

import contextlib
import importlib
import io
import os
import re
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from pool import ROOT, run_job


def example(name, *arguments):
    dist.destroy_process_group()
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.dict(os.environ, TPU_DIST_HANDSHAKE="compile"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        importlib.import_module(name).main()
    return output.getvalue()


def losses(pool, *arguments):
    """The first and the last loss that the example printed."""
    found = re.findall(r"(?:loss|to) (\d+\.\d+)", "".join(pool.run(example, *arguments)))
    return float(found[0]), float(found[-1])


@pytest.mark.parametrize(
    "arguments", [("tensor_parallel", "--layers", 2), ("pipeline",), ("train_sharded", "--tensor", 2)]
)
def test_it_learns(ranks, arguments):
    first, last = losses(ranks, *arguments, "--steps", 5)
    assert last < first


def test_a_run_on_two_slices_resumes_on_one(ranks, two_slices, tmp_path):
    common = ("train_sharded", "--steps", 5, "--checkpoint", tmp_path / "saved")
    first, _ = losses(two_slices, *common, "--replicas", 2)
    assert losses(ranks, *common)[0] < first - 0.1


def test_the_rust_example_needs_no_pytorch():
    code, output = run_job(
        "--virtual", "v5e:2x2", "--no-python", ROOT / "target/release/examples/pjrt_collectives"
    )
    assert code == 0, output
    assert re.findall(r"\[rank1\]: (.*)", output) == [
        "all_reduce [60.0, 64.0, 68.0, 72.0]",
        "all_gather [0.0, 10.0, 20.0, 30.0]",
        "reduce_scatter [31.0]",
        "all_to_all [1.0, 11.0, 21.0, 31.0]",
        "broadcast [30.0, 31.0, 32.0, 33.0]",
        "equal graphs: fused [15.0, 16.0, 17.0, 18.0]",
        "unequal graphs: split [15.0, 16.0, 17.0, 18.0]",
    ]
