"""The forms that are meant to stay native on a TPU: tiles, id order, and a bf16 all_gather with no bitcasts.

The virtual slice's ranks, positions and ids are three different orders, and each case permutes its group too.
"""

import dataclasses
import json
import os
import random
import re
import tempfile
import warnings
from contextlib import nullcontext
from unittest import mock

import newer_xla
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from pool import ROOT, Pool, fresh_world, run_job
from reference import bits, reduced, values
from test_collectives import counted
from test_fusion import modules
from test_groups import own_group
from tpu_dist import _native

MIB = 1 << 20
SPARSECORE = [
    f"xla_tpu_enable_sparse_core_collective_offload_{op}"
    for op in ("all_gather", "all_reduce", "reduce_scatter")
]


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    """`all_gather`, or the reduce op of a reduce_scatter."""
    dtype: torch.dtype
    block: tuple[int, ...]
    partition: tuple[tuple[int, ...], ...]
    seed: int = 0

    def input(self, rank):
        if self.op == "all_gather":
            return values(self.dtype, self.block, self.seed, rank, any_bits=True)
        shape = (len(self.partition[0]) * self.block[0], *self.block[1:])
        # Whole numbers this small have exact sums in any order, in bf16 too.
        generator = torch.Generator().manual_seed(self.seed * 1000 + rank)
        most = 100 // len(self.partition[0])
        return torch.randint(-most, most + 1, shape, generator=generator).to(self.dtype)

    def expected(self):
        """Each rank's."""
        results = {}
        for members in self.partition:
            inputs = [self.input(member) for member in members]
            if self.op == "all_gather":
                results |= dict.fromkeys(members, torch.cat(inputs))
            else:
                # Zeros of either sign are right.
                whole = (reduced(self.op, [each.double() for each in inputs]) + 0.0).to(self.dtype)
                results |= zip(members, whole.chunk(len(members)), strict=True)
        return results

    def call(self, tensor, group):
        if self.op == "all_gather":
            return functional.all_gather_single(tensor, 0, group)
        return functional.reduce_scatter_single(tensor, self.op.lower(), 0, group)


def random_cases(seed, by_id):
    """Large blocks of whole tiles, whole rows and odd sizes; and small ones, which id order alone changes."""
    draw = random.Random(seed)
    cases = []
    for op, dtype, members in [
        ("SUM", torch.float32, "any"),
        ("SUM", torch.bfloat16, "any"),
        ("AVG", torch.float32, "by id"),
        ("MAX", torch.int8, "any"),
        ("SUM", torch.float16, "pairs"),
        ("all_gather", torch.bfloat16, "by id"),
        ("all_gather", torch.bfloat16, "any"),
        ("all_gather", draw.choice([torch.float32, torch.float8_e5m2, torch.int64]), "any"),
    ]:
        least = MIB // dtype.itemsize // (2 if members == "pairs" else 4)
        odd = least + 2 * draw.randrange(3000) + 1
        for block in [
            (least + 4096 * draw.randrange(4),),
            draw.choice([(odd,), (1, odd), (least + 128 * draw.randrange(1, 8),)]),
            draw.choice([(1,), (draw.randrange(2, 300),), (3, 5), (2, 3, 128)]),
        ]:
            order = tuple(by_id if members == "by id" else draw.sample(range(4), 4))
            partition = (order[:2], order[2:]) if members == "pairs" else (order,)
            cases.append(Case(op, dtype, block, partition, len(cases)))
    return cases


def devices():
    """The ids in the order of a skinny module's device assignment, and this rank's."""
    from tpu_dist._core import seams

    return list(seams.distributed.all_global_device_ids()), seams.distributed.global_device_id()


def run_cases(cases, folder, mode, forms):
    """Checks each, and gives the module that it dumped, if it was a new one."""
    variables = {"TPU_DIST_FORMS": forms, "TPU_DIST_DUMP": str(folder), "TPU_DIST_HANDSHAKE": "compile"}
    texts = []
    with fresh_world(**variables) as rank, warnings.catch_warnings(action="ignore"):
        on_host, fused = counted("host_calls"), counted("graphs_fused")
        for case in cases:
            group = own_group([list(members) for members in case.partition])
            before = modules(folder, rank)
            torch._dynamo.reset()
            call = {
                "skinny": case.call,
                "region": tpu_dist.spmd_safe(case.call),
                "fused": torch.compile(case.call, backend="tpu", dynamic=False),
            }[mode]
            result = functional.wait_tensor(call(case.input(rank).to("tpu"), group))
            assert torch.equal(bits(result), bits(case.expected()[rank])), case
            texts.append("".join(text for name, text in modules(folder, rank).items() if name not in before))
        assert (on_host(), fused()) == (0, len(cases) if mode == "fused" else 0)
    return texts


def listed_ids(text, assignment):
    """The devices of the first replica group of the module's collective."""
    groups = json.loads(re.search(r"replica_groups = dense<(.*?)>", text)[1])
    return [assignment[position] for position in groups[0]]


def assert_forms(case, text, assignment, by_id, is_one_host):
    size, count = len(case.partition[0]), torch.Size(case.block).numel()
    is_large = size * count * case.dtype.itemsize >= MIB
    if size == 4:
        assert listed_ids(text, assignment) == sorted(assignment), case
    assert ("stablehlo.gather" in text) == (size == 4 and case.partition != (by_id,)), case
    if case.op != "all_gather":
        tiles = re.search(rf"\(tensor<{size}x(\d+)x128x\w+>\) -> tensor<1x\1x128x", text)
        assert bool(tiles) == is_large, case
        assert not tiles or int(tiles[1]) % (32 // case.dtype.itemsize) == 0, case
    elif case.dtype == torch.bfloat16:
        is_bare = is_one_host and is_large and case.partition == (by_id,) and count % 2048 == 0
        assert ("bitcast_convert" not in text) == is_bare, case


def layout(pool):
    """The device assignment of a skinny module, each rank's id, and the ranks in id order."""
    assignments, ids = zip(*pool.run(devices), strict=True)
    by_id = tuple(sorted(range(4), key=ids.__getitem__))
    assert list(ids) not in (assignments[0], sorted(ids))
    return assignments[0], list(ids), by_id


def assert_right_on_the_newer_xla(runs):
    """Each run is a case, its module, the device assignment, and the rank at each position of that."""
    launches = []
    for case, text, assignment, ranks in runs:
        is_bare = case.op == "all_gather" and "bitcast_convert" not in text
        launches.append(
            newer_xla.Launch(text, assignment, [[case.input(rank)] for rank in ranks], not is_bare)
        )
    for (case, _, _, ranks), results in zip(runs, newer_xla.run(launches), strict=True):
        expected = case.expected()
        for rank, [result] in zip(ranks, results, strict=True):
            assert torch.equal(result, bits(expected[rank])), (case, rank)


@pytest.mark.parametrize(("pool", "seed"), [("ranks", 1), ("two_slices", 2)])
def test_skinny_modules_are_right_on_the_virtual_slice_and_on_the_newer_xla(request, tmp_path, pool, seed):
    ranks = request.getfixturevalue(pool)
    assignment, ids, by_id = layout(ranks)
    cases = random_cases(seed, by_id)
    texts, *others = ranks.run(run_cases, cases, tmp_path, "skinny", "ordered")
    assert others == [texts] * 3
    for case, text in zip(cases, texts, strict=True):
        assert_forms(case, text, assignment, by_id, pool == "ranks")
    at_positions = [ids.index(each) for each in assignment]
    assert_right_on_the_newer_xla(
        [(*each, assignment, at_positions) for each in zip(cases, texts, strict=True)]
    )


@pytest.mark.parametrize("mode", ["region", "fused"])
def test_fused_modules_have_the_same_forms_on_a_device_assignment_in_rank_order(ranks, tmp_path, mode):
    _, ids, by_id = layout(ranks)
    cases = [random_cases(3, by_id)[index] for index in (0, 4, 13, 15, 19)]
    for case, text in zip(cases, ranks.run(run_cases, cases, tmp_path, mode, "ordered")[0], strict=True):
        assert_forms(case, text, ids, by_id, True)


@pytest.mark.parametrize("forms", ["", "plain"])
def test_a_small_slice_keeps_rank_order_and_plain_has_no_new_form(ranks, tmp_path, forms):
    assignment, ids, by_id = layout(ranks)
    cases = [
        Case("SUM", torch.float32, (MIB // 16,), ((0, 1, 2, 3),)),
        Case("all_gather", torch.bfloat16, (MIB // 8,), (by_id,)),
    ]
    scatter, gather = ranks.run(run_cases, cases, tmp_path, "skinny", forms)[0]
    assert listed_ids(scatter, assignment) == ids
    assert ("x128x" in scatter, "bitcast_convert" not in gather) == (not forms, False)


def with_one_unknown_device(case, folder):
    from tpu_dist import _core

    with (
        mock.patch.object(_core, "own_device", side_effect=KeyError("coords"))
        if dist.get_rank() == 1
        else nullcontext()
    ):
        return run_cases([case], folder, "skinny", "ordered")


def test_if_one_device_does_not_say_where_it_is_no_rank_goes_by_ids(ranks, tmp_path):
    assignment, ids, _ = layout(ranks)
    case = Case("SUM", torch.float32, (MIB // 16,), ((0, 1, 2, 3),))
    for [text] in ranks.run(with_one_unknown_device, case, tmp_path):
        assert listed_ids(text, assignment) == ids and "x128x" in text


def test_the_modules_of_a_4x4x4_slice_are_right_on_the_newer_xla():
    """Those that `tpu-dist check` compiles: for the world in rank order, and for the planner's one axis."""
    placed = _native.plan_mesh("v5p:4x4x4", 1, [64], None, None).devices()
    ids = [device["id"] for device in sorted(placed, key=lambda device: device["rank"])]
    members = {"world": tuple(range(64)), "axis 0": tuple(device["rank"] for device in placed)}
    texts = {case.name: case.code().decode() for case in _native.suite("v5p:4x4x4", 1, [64])}
    runs = []
    for groups, form, op, block in [
        ("world", "padded reduce_scatter", "SUM", 16381),
        ("world", "flat all_gather", "all_gather", 16384),
        ("axis 0", "flat all_gather", "all_gather", 16384),
    ]:
        text = texts[f"{groups}: large {form} bf16"]
        assert listed_ids(text, ids) == sorted(ids) != ids
        assert ("stablehlo.gather" in text) == (groups == "world")
        runs.append((Case(op, torch.bfloat16, (block,), (members[groups],)), text, ids, range(64)))
    assert_right_on_the_newer_xla(runs)


def test_a_job_on_a_4x4x4_slice_lists_its_devices_by_id_unasked(tmp_path):
    """The example needs no torch, so 64 of it fit. Its device assignment is in id order."""
    example = ROOT / "target/release/examples/pjrt_collectives"
    code, output = run_job(
        "--virtual", "v5p:4x4x4", "--no-python", example, env={"TPU_DIST_DUMP": str(tmp_path)}
    )
    assert code == 0, output[-4000:]
    for rank in range(64):
        assert f"[rank{rank}]: all_gather {[10.0 * each for each in range(64)]}" in output
        assert f"[rank{rank}]: reduce_scatter [{630.0 + rank}]" in output
    moved = [text for text in modules(tmp_path, 0).values() if "stablehlo.gather" in text]
    assert [listed_ids(text, range(64)) for text in moved] == [list(range(64))] * 2


def options_seen(switch):
    """For each kind of module, the options for TPUs with which the core has it compiled."""

    def total(x):
        return functional.all_reduce(x.tanh(), "sum", dist.group.WORLD) * 2

    variables = {
        "TPU_DIST_SPARSECORE": switch,
        "TPU_DIST_HANDSHAKE": "compile",
        "TPU_DIST_VIRTUAL_VERBOSE": "1",
    }
    seen, terminal = [], os.dup(2)
    with fresh_world(**variables) as rank, warnings.catch_warnings(action="ignore"):
        torch._dynamo.reset()
        for call in (total, tpu_dist.spmd_safe(total), torch.compile(total, backend="tpu"), torch.sin):
            with tempfile.TemporaryFile("w+") as log:
                os.dup2(log.fileno(), 2)
                try:
                    call(values(torch.float32, (7, 11), rank).to("tpu")).cpu()
                finally:
                    os.dup2(terminal, 2)
                log.seek(0)
                seen.append(set(re.findall(r"ignores the compiler option (\w+sparse_core\w+)", log.read())))
    os.close(terminal)
    return seen


def test_one_setting_gives_each_module_with_collectives_the_sparsecore_options():
    pool = Pool(2, "--virtual", "v6e:1x2", env={"TORCH_TPU_TIER2_COMPILATION_CACHE": "disabled"})
    try:
        # The same modules again must miss the core's cache.
        assert pool.run(options_seen, "0")[0] == [set()] * 4
        assert pool.run(options_seen, "1")[0] == [set(SPARSECORE)] * 3 + [set()]
    finally:
        pool.close()


def start_with(variables, on_ranks):
    own = variables if dist.get_rank() in on_ranks else {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            with fresh_world(**own):
                pass
        except ValueError as error:
            return str(error)
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize(("name", "value"), [("TPU_DIST_FORMS", "plain"), ("TPU_DIST_SPARSECORE", "1")])
def test_ranks_with_different_settings_do_not_start(ranks, name, value):
    for message in ranks.run(start_with, {name: value}, [2]):
        assert f"{name}={value}".lower() in message.lower() and "but this rank has" in message


def test_a_chip_with_no_sparsecore_says_so_once(ranks):
    said = ranks.run(start_with, {"TPU_DIST_SPARSECORE": "1"}, range(4))
    assert ["TPU_DIST_SPARSECORE has no effect" in each for each in said] == [True, False, False, False]
