"""Every collective on every route. The counters show that a call took the route that it was meant to."""

import warnings
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import tpu_dist
from tpu_dist import _environment
from tpu_dist._selftest import cases
from tpu_dist._selftest.cases import Members, Trial
from tpu_dist._selftest.context import Context

USUAL = [torch.float32, torch.bfloat16, torch.int32]
OTHERS = [dtype for dtype in cases.EXACT_UP_TO if dtype not in USUAL]
ROUTE_COUNTERS = [
    "device_calls",
    "ring_calls",
    "host_calls",
    "votes_won",
    "votes_lost",
    "graphs_fused",
    "graphs_split",
]
Operands = tuple[list[Tensor], list[Tensor]]


def _counts() -> Counter[str]:
    counts = tpu_dist.stats()
    return Counter({name: counts[name] for name in ROUTE_COUNTERS})


@dataclass(frozen=True)
class Route:
    """The counters that a call on this route raises, and those that it may raise too."""

    always: Set[str]
    sometimes: Set[str] = frozenset()

    def explains(self, counted: Set[str]) -> bool:
        return self.always <= counted <= self.always | self.sometimes


DEVICE = Route({"device_calls"})
HOST = Route({"host_calls"})
VOTED = Route({"device_calls", "votes_won"})
SPLIT = Route({"graphs_split", "device_calls"})
FUSED = Route({"graphs_fused"}, {"device_calls"})
SPLIT_OR_EAGER = Route({"device_calls"}, {"graphs_split"})
NOT_ON_DEVICE = Route(set(), {"host_calls"})
"""Small sends and receives go through the host."""
RING = Route({"ring_calls"}, {"votes_lost"})
LONE = Route(set(), {"device_calls", "host_calls"})
"""A group of one rank only copies, unless it is the whole world."""


def _verify(
    context: Context, trials: list[Trial], run: Callable[[], list[list[Tensor]]], route: Route
) -> None:
    """`run` gives each trial's results."""
    label = trials[0].label if len(trials) == 1 else f"a graph of {len(trials)} collectives"
    with context.findings.catching(label), warnings.catch_warnings(action="ignore"):
        before = _counts()
        for trial, results in zip(trials, run(), strict=True):
            context.findings.add(trial.problem(results))
        counted = _counts() - before
        problem = f"{label} took another route: it counted {dict(counted)}, not {sorted(route.always)}"
        context.findings.require(route.explains(counted.keys()), problem)


def _verify_each(
    context: Context,
    trials: list[Trial],
    route: Route,
    run: Callable[[Trial], list[Tensor]] = lambda trial: trial.run("tpu"),
    of_messages: Route = NOT_ON_DEVICE,
) -> None:
    def alone(trial: Trial) -> Callable[[], list[list[Tensor]]]:
        return lambda: [run(trial)]

    for trial in trials:
        own = of_messages if trial.case.is_message else LONE if len(trial.members.ranks) == 1 else route
        _verify(context, [trial], alone(trial), own)
    context.findings.observe(cases=len(trials))


def _own_group(context: Context, groups: list[list[int]]) -> Members | None:
    made = [(ranks, dist.new_group(ranks, timeout=context.timeout)) for ranks in groups]
    own = (Members(group, ranks, ranks.index(context.rank)) for ranks, group in made if context.rank in ranks)
    return next(own, None)


def device(context: Context) -> None:
    world = cases.world()
    trials = [trial for shift in range(len(USUAL)) for trial in cases.trials(world, USUAL, shift)]
    unique = {trial.label: trial for trial in trials + cases.trials(world, OTHERS)}
    _verify_each(context, list(unique.values()), DEVICE)


def _siblings(context: Context, groups: list[list[int]], route: Route, shift: int, mode: str) -> None:
    # A sibling that is still compiling must not cost a vote.
    grace = str(context.timeout.total_seconds() / 2)
    with context.world_with(TPU_DIST_SUBGROUPS=mode, TPU_DIST_VOTE_GRACE=grace):
        members = _own_group(context, groups)
        assert members is not None
        # Siblings find each other by one vote, even in lockstep.
        dist.all_reduce(torch.ones(1).to("tpu"), group=members.group)
        _verify_each(context, cases.trials(members, USUAL, shift), route)


def vote(context: Context) -> None:
    even_and_odd = [list(range(first, context.size, 2)) for first in range(2)]
    _siblings(context, even_and_odd, VOTED, 0, "vote")


def lockstep(context: Context) -> None:
    half = context.size // 2
    _siblings(context, [list(range(half)), list(range(half, context.size))], DEVICE, 1, "lockstep")


def staging(context: Context) -> None:
    """No module can serve a group that has no equal siblings."""
    with context.world_with(TPU_DIST_TRANSFERS="host"):
        if members := _own_group(context, [list(range(1, context.size))]):
            _verify_each(context, cases.trials(members, USUAL, 2), HOST)


def transfers(context: Context) -> None:
    """The same for a group inside the first slice, whose devices can send to each other."""
    in_slice = context.size // _environment.required("MEGASCALE_NUM_SLICES")
    with context.world_with(TPU_DIST_TRANSFERS="all"):
        if members := _own_group(context, [list(range(in_slice > 2, in_slice))]):
            _verify_each(context, cases.trials(members, USUAL, 0), RING, of_messages=DEVICE)


def _negated(trial: Trial) -> Operands:
    inputs, outputs = [-tensor for tensor in trial.inputs], trial.outputs
    return [tensor.to("tpu") for tensor in inputs], [tensor.to("tpu") for tensor in outputs]


def _amid_compute(trial: Trial, negated: Operands) -> list[Tensor]:
    """The call with an operation on either side for it to be fused with. The results come out negated."""
    inputs, outputs = negated
    results = trial.call([-tensor for tensor in inputs], [tensor.clone() for tensor in outputs])
    return [-result for result in results]


def _restored(results: list[Tensor]) -> list[Tensor]:
    return [-result.cpu() for result in results]


def _in_region(trial: Trial) -> list[Tensor]:
    if not trial.case.is_symmetric(len(trial.members.ranks)):
        # Compute on tensors that only the root has would break the region's promise.
        operands = trial.operands("tpu")
        with tpu_dist.spmd_safe():
            return trial.call(*operands)
    negated = _negated(trial)
    with tpu_dist.spmd_safe():
        results = _amid_compute(trial, negated)
    return _restored(results)


def region(context: Context) -> None:
    _verify_each(context, cases.trials(cases.world(), USUAL), DEVICE, _in_region)


def _compiled(trials: list[Trial], **options: Any) -> list[list[Tensor]]:
    def model(operands: list[Operands]) -> list[list[Tensor]]:
        return [_amid_compute(trial, negated) for trial, negated in zip(trials, operands, strict=True)]

    torch._dynamo.reset()
    compiled = torch.compile(model, backend="tpu", **options)
    return [_restored(results) for results in compiled([_negated(trial) for trial in trials])]


def split(context: Context) -> None:
    trials = cases.trials(cases.world(), USUAL, 1)
    traced = [trial for trial in trials if trial.case.is_fusable]
    _verify(context, traced, lambda: _compiled(traced, fullgraph=True), SPLIT)
    # torch.compile traces some of the rest, and breaks the graph at the others.
    rest = [trial for trial in trials if not trial.case.is_fusable]
    _verify_each(context, rest, SPLIT_OR_EAGER, lambda trial: _compiled([trial])[0])
    context.findings.observe(cases=len(trials))


def fused(context: Context) -> None:
    with context.world_with(TPU_DIST_HANDSHAKE="compile"):
        trials = [trial for trial in cases.trials(cases.world(), USUAL, 2) if trial.case.is_fusable]
        _verify(context, trials, lambda: _compiled(trials, fullgraph=True), FUSED)
    context.findings.observe(cases=len(trials))


SPECIAL_BITS = {
    # -0.0, the infinities, a quiet NaN with a payload, a negative and a signalling NaN, and two subnormals.
    torch.float32: [0x80000000, 0x7F800000, 0xFF800000, 0x7FC12345, 0xFFC00001, 0x7F800001, 1, 0x807FFFFF],
    torch.bfloat16: [0x8000, 0x7F80, 0xFF80, 0x7FC5, 0xFFC1, 0x7F81, 1, 0x807F],
}


def bits(context: Context) -> None:
    root = context.size - 1
    for dtype, patterns in SPECIAL_BITS.items():
        integer = torch.int32 if dtype.itemsize == 4 else torch.int16
        everyones = torch.stack([torch.tensor(patterns).roll(rank) for rank in range(context.size)]).to(
            integer
        )
        own = everyones[context.rank].view(dtype)
        # What the copies to and from the device do is not a collective's fault.
        copied = everyones.view(dtype).to("tpu").cpu().view(integer)
        context.findings.observe(**{f"a copy keeps the bits of {dtype}": torch.equal(copied, everyones)})

        sent, whole = own.to("tpu"), torch.zeros(everyones.numel(), dtype=dtype).to("tpu")
        parts = (
            [torch.zeros_like(own).to("tpu") for _ in range(context.size)] if context.rank == root else None
        )
        dist.all_gather_single(whole, sent)
        dist.gather(sent, parts, root)
        dist.broadcast(sent, root)
        results = {"all_gather": (whole.cpu(), copied.flatten()), "broadcast": (sent.cpu(), copied[root])}
        if parts:
            results["gather"] = torch.stack([part.cpu() for part in parts]), copied
        for name, (got, expected) in results.items():
            text = cases.difference(got.view(integer), expected)
            context.findings.add(text and f"the bits of {dtype} through {name}: {text}")
