"""Skinny and fused modules: eager, in `spmd_safe`, and under `torch.compile`."""

import contextlib
import importlib
import importlib.metadata
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from pool import fresh_world
from reference import values
from test_collectives import counted
from test_groups import own_group
from torch._dynamo.utils import counters


def data(rank, rows=4):
    return values(torch.float32, (rows, 4), rank) / 4


def modules(folder, rank):
    return {path.name: path.read_text() for path in sorted(Path(folder, f"rank-{rank}").glob("*.mlir"))}


def is_fused(text):
    return "all_reduce" in text and "tanh" in text


def different_maths(folder, mode):
    from torch_tpu._internal import execution_mode

    with fresh_world(TPU_DIST_DUMP=str(folder)) as rank, warnings.catch_warnings(action="ignore"):
        maths = [torch.tanh, lambda x: x.t() * 3, lambda x: torch.ones_like(x), lambda x: (x @ x).relu()]
        with execution_mode.set_eager_mode(getattr(execution_mode.EagerMode, mode)):
            x = maths[rank](data(rank).to("tpu"))
            dist.all_reduce(x)
            if rank == 0:
                assert (x * 2).sum().item() != 0
            # Only rank 3 keeps this result, and it needs the others' part.
            y = (x + rank).exp().log()
            dist.all_reduce(y, dist.ReduceOp.MAX)
            y = y if rank == 3 else None
            dist.all_reduce(x)
        total = sum(maths[other](data(other)) for other in range(4))
        torch.testing.assert_close(x.cpu(), 4 * total)
        if rank == 3:
            torch.testing.assert_close(y.cpu(), total + 3)


@pytest.mark.parametrize("mode", ["DEFER_NEVER", "DEFER_NEVER_AND_LAUNCH_BLOCKING", "DEFER_AND_FUSE"])
def test_ranks_with_different_maths_run_identical_modules(ranks, tmp_path, mode):
    ranks.run(different_maths, tmp_path, mode)
    assert len(modules(tmp_path, 0)) == 2
    assert all(modules(tmp_path, rank) == modules(tmp_path, 0) for rank in range(4))


BOUNDED_CALLS = {
    "marked": lambda x: dist.all_reduce(x),
    "sliced": lambda x: dist.all_reduce((x * 2)[1:]),
    "gathered": lambda x: dist.all_gather_single(torch.empty(16, 4, device="tpu"), x * 2),
    "broadcast": lambda x: dist.broadcast(x * 2, 1),
    "permuted": lambda x: functional.permute_tensor(x * 2, [1, 2, 3, 0], dist.group.WORLD),
}


def bounded(rank):
    from torch_tpu._internal.dynamism import mark_dynamic

    mark_dynamic(x := data(rank).to("tpu"), 0, 2, 8)
    return x


def bounded_in_a_region(call):
    with fresh_world() as rank:
        x = bounded(rank)
        with pytest.raises(RuntimeError, match="mark_dynamic has bounded"), tpu_dist.spmd_safe():
            BOUNDED_CALLS[call](x)


@pytest.mark.parametrize("call", BOUNDED_CALLS)
def test_a_region_refuses_a_bounded_tensor(ranks, call):
    ranks.run(bounded_in_a_region, call)


def bounded_in_a_loop():
    with fresh_world() as rank:
        x = bounded(rank)
        with pytest.raises(RuntimeError, match=r"has bounded|specialize custom kernel"), tpu_dist.spmd_safe():
            for _ in range(60):
                dist.all_reduce(x := x / 4)


def test_a_region_refuses_a_bounded_tensor_where_the_core_launches_a_loop(ranks):
    ranks.run(bounded_in_a_loop)


def made_of_a_bounded_tensor(folder):
    with fresh_world(TPU_DIST_DUMP=str(folder)) as rank:
        x = bounded(rank)
        with tpu_dist.spmd_safe():
            dist.all_reduce(sums := x.tanh().sum(0))
            dist.all_reduce(sums := sums.sin())
        torch.testing.assert_close(sums.cpu(), 4 * sum(data(each).tanh().sum(0) for each in range(4)).sin())


def test_a_region_fuses_what_is_made_of_a_bounded_tensor(ranks, tmp_path):
    ranks.run(made_of_a_bounded_tensor, tmp_path)
    (fused,) = (text for name, text in modules(tmp_path, 0).items() if name.startswith("fused"))
    assert is_fused(fused) and fused.count("stablehlo.all_reduce") == 2


def loops_in_a_region(folder, dumping):
    from torch_tpu._internal.execution_mode import EagerMode, set_eager_mode

    importlib.import_module("torch_tpu._internal.dynamism")
    with fresh_world(**({"TPU_DIST_DUMP": str(folder)} if dist.get_rank() in dumping else {})) as rank:
        x = data(rank).to("tpu")
        with tpu_dist.spmd_safe(), warnings.catch_warnings(action="ignore"):
            for _ in range(50):
                dist.all_reduce(x := x / 4)
            with set_eager_mode(EagerMode.DEFER_AND_FUSE):
                for _ in range(50):
                    dist.all_reduce(x := x / 4)
        torch.testing.assert_close(x.cpu(), sum(map(data, range(4))) / 4)


@pytest.mark.parametrize("dumping", [(), (2,), (0, 1, 2, 3)])
def test_a_loop_in_a_region_is_right_and_is_dumped_whole(ranks, tmp_path, dumping):
    ranks.run(loops_in_a_region, tmp_path, dumping)
    for rank in dumping:
        (fused,) = (text for name, text in modules(tmp_path, rank).items() if name.startswith("fused"))
        assert fused.count("stablehlo.all_reduce") == 100


def permutes_in_a_region(folder):
    with fresh_world(TPU_DIST_DUMP=str(folder)) as rank:
        x = data(rank).to("tpu")
        with tpu_dist.spmd_safe():
            x = functional.permute_tensor(x.tanh(), [2, 0, 3, 1], dist.group.WORLD).sin()
            x = functional.permute_tensor(x, [1, 2, 3, 0], dist.group.WORLD)
        torch.testing.assert_close(x.cpu(), data([2, 0, 3, 1].index((rank - 1) % 4)).tanh().sin())


def test_an_eager_region_fuses_a_permutation(ranks, tmp_path):
    ranks.run(permutes_in_a_region, tmp_path)
    (fused,) = (text for name, text in modules(tmp_path, 0).items() if name.startswith("fused"))
    assert all(f"stablehlo.{each}" in fused for each in ("tanh", "collective_permute", "sine"))


def layer(x, group=None):
    group = group or dist.group.WORLD
    total = functional.all_reduce(torch.tanh(x @ x.t()).sum(0, keepdim=True)[:, :2], "sum", group)
    return functional.all_gather_tensor(total * x.sum(), 0, group) + 1


def expected(members=range(4), rows=lambda rank: 4):
    inputs = [data(rank, rows(rank)) for rank in members]
    total = sum(torch.tanh(x @ x.t()).sum(0, keepdim=True)[:, :2] for x in inputs)
    return torch.cat([total * x.sum() for x in inputs]) + 1


def in_a_context(x):
    with tpu_dist.spmd_safe():
        return tpu_dist.spmd_safe(layer)(x)


def spelled(spelling):
    with warnings.catch_warnings(action="ignore"):
        cores = torch.tpu.distributed.spmd_safe(layer)
    ours = {"decorator": tpu_dist.spmd_safe(layer), "called": tpu_dist.spmd_safe()(layer)}
    return {"plain": layer, "context": in_a_context, "core's": cores, **ours}[spelling]


@contextlib.contextmanager
def compiling(handshake, folder=""):
    """Gives the rank, and a function for the graphs fused, the graphs split and our warnings."""
    torch._dynamo.reset()
    with (
        fresh_world(TPU_DIST_HANDSHAKE=handshake, TPU_DIST_DUMP=str(folder)) as rank,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        fused, split = counted("graphs_fused"), counted("graphs_split")
        yield (
            rank,
            lambda: (
                fused(),
                split(),
                [str(each.message) for each in caught if "tpu_dist" in str(each.message)],
            ),
        )


def same_everywhere(folder, handshake, spelling, compiled):
    with compiling(handshake, folder) as (rank, outcome):
        function = (
            torch.compile(spelled(spelling), backend="tpu", fullgraph=True) if compiled else spelled(spelling)
        )
        for _ in range(3):
            torch.testing.assert_close(function(data(rank).to("tpu")).cpu(), expected())
        return outcome()


@pytest.mark.parametrize(
    ("handshake", "spelling", "compiled", "counts"),
    [
        ("off", "plain", True, (0, 1)),
        ("compile", "plain", True, (1, 0)),
        ("dispatch", "plain", True, (1, 0)),
        *[("off", spelling, True, (1, 0)) for spelling in ("decorator", "called", "context", "core's")],
        *[("off", spelling, False, (0, 0)) for spelling in ("decorator", "context", "core's")],
    ],
)
def test_collectives_are_fused_only_when_asked(ranks, tmp_path, handshake, spelling, compiled, counts):
    assert ranks.run(same_everywhere, tmp_path, handshake, spelling, compiled) == [(*counts, [])] * 4
    dumped = list(modules(tmp_path, 0).values())
    assert any(map(is_fused, dumped)) == (counts != (0, 1))
    assert len(dumped) == (1 if counts[0] else 2 if compiled else 3)


def with_libtpu_in_no_package(folder):
    from tpu_dist._core import pieces

    def version(name, installed=importlib.metadata.version):
        if name == "libtpu":
            raise importlib.metadata.PackageNotFoundError(name)
        return installed(name)

    with (
        mock.patch("importlib.metadata.version", version),
        mock.patch.object(pieces, "_versions", pieces._versions.__wrapped__),
    ):
        return same_everywhere(folder, "compile", "plain", True)


def test_a_graph_fuses_where_libtpu_came_in_no_package(ranks, tmp_path):
    assert ranks.run(with_libtpu_in_no_package, tmp_path) == [(1, 0, [])] * 4


def late_inside_a_region():
    with compiling("off") as (rank, _):
        compiled = torch.compile(spelled("decorator"), backend="tpu", fullgraph=True)
        x = data(rank).to("tpu")
        compiled(x).cpu()
        for delay in (0, 0.05, 0.05):
            with tpu_dist.spmd_safe():
                first, deferred = compiled(x), torch.tanh(x[:, :2])
                time.sleep(delay * (rank == 2))
                second = compiled(x)
                total = functional.all_reduce(first + second * 2 + deferred, "sum", dist.group.WORLD)
            rest = sum(torch.tanh(data(other)[:, :2]) for other in range(4))
            torch.testing.assert_close(total.cpu(), expected() * 12 + rest)


def test_a_region_is_cut_alike_however_late_a_rank_is_between_its_compiled_calls(ranks):
    ranks.run(late_inside_a_region, timeout=100)


def differing(handshake, what, spelling):
    with compiling(handshake) as (rank, outcome):
        rows = (lambda rank: 3 if rank == 2 else 4) if what == "shape" else (lambda rank: 4)
        scale, inner = 2.0 if rank == 2 and what != "shape" else 1.0, spelled(spelling)
        scaled = (
            (lambda x: inner(x) * torch.tensor([scale, 1.0], device="tpu"))
            if what == "tensor"
            else (lambda x: inner(x) ** scale)
        )
        function = torch.compile(scaled, backend="tpu")
        for _ in range(2):
            wanted = expected(rows=rows)
            wanted = wanted * torch.tensor([scale, 1.0]) if what == "tensor" else wanted**scale
            torch.testing.assert_close(function(data(rank, rows(rank)).to("tpu")).cpu(), wanted)
        return outcome()


@pytest.mark.parametrize(
    ("handshake", "what", "spelling", "difference"),
    [
        ("compile", "shape", "plain", "torch.float32[3, 4]"),
        ("dispatch", "power", "plain", "2.0"),
        ("compile", "tensor", "plain", "constant torch.float32[2]"),
        ("off", "shape", "decorator", "torch.float32[3, 4]"),
    ],
)
def test_graphs_that_differ_are_split_with_one_warning(ranks, handshake, what, spelling, difference):
    for fused, split, (warning,) in ranks.run(differing, handshake, what, spelling):
        # Only a difference at the end leaves a first half to fuse.
        assert (fused, split) == (int(what != "shape"), 1)
        assert "ranks 0,1,3  graph" in warning and difference in warning.partition("The first difference")[2]


def recompiles_alone(handshake):
    def function(x, extra):
        return layer(x) * 2 if extra else layer(x)

    with compiling(handshake) as (rank, _):
        compiled = torch.compile(function, backend="tpu")
        for step in range(4):
            extra = rank == 1 and step == 2
            torch.testing.assert_close(compiled(data(rank).to("tpu"), extra).cpu(), expected() * (1 + extra))


@pytest.mark.parametrize("handshake", ["off", "dispatch"])
def test_one_rank_may_recompile_alone(ranks, handshake):
    ranks.run(recompiles_alone, handshake)


def breaks_elsewhere(handshake):
    def function(x, breaks):
        x = functional.all_reduce(x.sin(), "sum", dist.group.WORLD) + 1
        if breaks:
            torch._dynamo.graph_break()
        return functional.all_reduce(x.cos(), "max", dist.group.WORLD) * 2

    with compiling(handshake) as (rank, outcome):
        compiled = torch.compile(function, backend="tpu") if rank != 3 else function
        for _ in range(2):
            result = compiled(data(rank).to("tpu"), rank == 1).cpu()
            torch.testing.assert_close(result, (sum(data(other).sin() for other in range(4)) + 1).cos() * 2)
        return outcome()[0]


@pytest.mark.parametrize("handshake", ["compile", "dispatch"])
def test_graph_breaks_may_fall_elsewhere_or_a_rank_may_not_compile(ranks, handshake):
    assert ranks.run(breaks_elsewhere, handshake) == [0] * 4


def other_layout(partition, handshake, cache):
    from unittest import mock

    cold = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/{dist.get_rank()}"}
    with compiling(handshake) as (rank, outcome), mock.patch.dict("os.environ", cold):
        group, hits = own_group(partition), counters["aot_autograd"]["autograd_cache_hit"]
        # The same name and size as on an earlier run, which is all that the cache's key sees.
        result = torch.compile(lambda x: layer(x, group), backend="tpu")(data(rank).to("tpu"))
        torch.testing.assert_close(result.cpu(), expected(dist.get_process_group_ranks(group)))
        return outcome()[0], counters["aot_autograd"]["autograd_cache_hit"] - hits


@pytest.mark.parametrize("handshake", ["off", "compile"])
def test_a_cached_graph_takes_part_and_follows_the_new_layout(ranks, tmp_path, handshake):
    fused = int(handshake != "off")
    assert ranks.run(other_layout, [[0, 1], [2, 3]], handshake, tmp_path) == [(fused, 0)] * 4
    # Ranks 1 and 2 change to a group of another name, so only the other two have a warm cache.
    assert ranks.run(other_layout, [[2, 0], [1, 3]], handshake, tmp_path) == [
        (fused, 1),
        (fused, 0),
        (fused, 0),
        (fused, 1),
    ]


def mixed_graph():
    def function(x, rows, columns, three):
        x = functional.all_reduce(x.tanh(), "sum", rows)
        x = functional.reduce_scatter_tensor(x * 2, "avg", 0, columns)
        x = functional.broadcast(x + 1, 3, dist.group.WORLD)
        return functional.all_reduce(x * 2, "sum", three) - 1

    with compiling("dispatch") as (rank, outcome):
        groups = [
            own_group(partition) for partition in ([[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 1, 2], [3]])
        ]
        head = torch.compile(function, backend="tpu")
        with torch.no_grad():
            result = head(data(rank).to("tpu"), *groups).cpu()
        wanted = sum(data(other).tanh() for other in range(4))[2:] + 1
        torch.testing.assert_close(result, wanted * (6 if rank < 3 else 2) - 1)
        return outcome()[0]


def test_a_graph_on_a_2d_mesh_with_a_root_and_unequal_groups(ranks):
    assert ranks.run(mixed_graph) == [1] * 4


def dynamic_sizes():
    with compiling("dispatch") as (rank, outcome):
        compiled = torch.compile(
            lambda x: functional.all_reduce(x.tanh(), "sum", dist.group.WORLD) * x.size(0), backend="tpu"
        )
        for rows in (3, 5, 3):
            x = data(rank, rows).to("tpu")
            torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
            torch.testing.assert_close(
                compiled(x).cpu(), sum(data(other, rows).tanh() for other in range(4)) * rows
            )
        return outcome()[0]


def test_each_size_of_a_dynamic_graph_is_agreed_on(ranks):
    assert ranks.run(dynamic_sizes) == [2] * 4


def lacking_in_the_engine():
    x = values(torch.float32, (2, 2, 7, 8), dist.get_rank())
    attention = torch.nn.functional.scaled_dot_product_attention
    for function in (
        lambda x: x.cumsum(2),
        lambda x: x.cumprod(-1),
        lambda x: (x > 0).cumsum(0),
        lambda x: x.clone().cumsum_(3),
        lambda x: attention(x, x, x, is_causal=True),
    ):
        torch.testing.assert_close(function(x.to("tpu")).cpu(), function(x))


def test_the_virtual_slice_has_scans_and_attention(ranks):
    ranks.run(lacking_in_the_engine)
