"""The pieces that a compiled graph with collectives is cut into, and how each runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tpu_dist import _backend, _environment, _native, _signals, _threads, _world
from tpu_dist._core import capacity, constants, deferred, executor, nodes, offload, seams
from tpu_dist._core.offsets import AtOffsets, offsets_of, unboxed
from tpu_dist._core.recipes import Recipe, Ref, describe
from tpu_dist._packages import version_of
from tpu_dist._recent import Recent
from tpu_dist._regions import ANNOTATION, promised, state

_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_DIST_VIRTUAL")
_IDENTITY = """module @tpu_dist_witness {
  func.func public @main(%x: tensor<1xi32>) -> tensor<1xi32> { return %x : tensor<1xi32> }
}"""
CoresCompiler: Any = seams.split_compiler.SplitCompiler
_CoresSplit: Any = seams.split_compiler._SplitCompiledExecutable
_Artifact: Any = seams.compiler.CompiledArtifact


@functools.cache
def _versions() -> str:
    return ", ".join(f"{name} {version_of(name)}" for name in ("tpu-dist", "torch", "torch-tpu", "libtpu"))


def _options(is_forward: bool) -> list[str]:
    variables = _environment.variables()
    names = sorted(
        name for name in variables if name in _COMPILER_VARIABLES or name.startswith("TORCH_TPU_INTERNAL")
    )
    return [
        _versions(),
        f"forward={is_forward} matmul={torch.get_float32_matmul_precision()}",
        f"excess precision={seams.device_ops._get_allow_excess_precision()}",
        *(f"{name}={variables[name]}" for name in names),
    ]


def _custom_layout(value: Any) -> Any:
    return executor.custom_layout(value) if torch.is_tensor(value) and not value.is_cpu else None


def _describe_input(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        place = f"strides {list(value.stride())} offset {value.storage_offset()}"
        return (
            f"{value.dtype}{list(value.shape)} on {value.device.type}, {place}{_custom_layout(value) or ''}"
        )
    return (
        type(value).__name__
        if isinstance(value, torch.distributed.ProcessGroup | torch.Generator)
        else describe(value)
    )


def _add_witness(module: fx.GraphModule, world: _world.World) -> None:
    """Adds a small last output, for the launch's event. It also gives the module our device assignment, which
    the core drops from a loop's body."""
    program = executor.Program(_IDENTITY, [("int32", [1])])

    def witness() -> torch.Tensor:
        return program.call([torch.zeros(1, dtype=torch.int32, device="tpu")], world.device_ids)[0]

    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        output.args = ((*output.args[0], module.graph.call_function(witness)),)  # type: ignore[misc]
    module.recompile()


def _add_checks(module: fx.GraphModule) -> list[tuple[Any, ...]]:
    """Adds an output for each `check_counts`, and gives the other arguments of each."""
    checks = module.graph.find_nodes(op="call_function", target=torch.ops.tpu_dist.check_counts.default)
    output = module.graph.output_node()
    output.args = ((*output.args[0], *(check.args[1] for check in checks)),)  # type: ignore[misc]
    return [check.args[2:] for check in checks]


def _backends(groups: list[Any], args: Sequence[Any]) -> list[_backend.Backend | None]:
    """A group is a name, or the input that holds it."""
    return [_backend.backend_of(args[group.index] if isinstance(group, Ref) else group) for group in groups]


def _promise(backends: list[_backend.Backend]) -> str:
    promises = {backend.promise() for backend in backends}
    return "unordered" if "unordered" in promises else promises.pop()


class Skinny(_Artifact):  # type: ignore[misc]
    """One collective between compiled pieces.

    The first of a graph `counts` it, and has its `outline` if only the handshake is missing to fuse it.
    """

    def __init__(self, recipe: Recipe, counts: bool, is_promised: bool, outline: str | None) -> None:
        super().__init__()
        self._recipe, self._counts, self._is_promised = recipe, counts, is_promised
        self._module, self._outline, self._runs = recipe.build(), outline, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Skinny, (self._recipe, self._counts, self._is_promised, self._outline)

    def __call__(self, *args: Any) -> Any:
        self._runs += 1
        if self._counts and self._runs == 1:
            _native.Graph.count_split()
        if self._outline is not None and _world.current is not None:
            _world.current.native.note_unfused(self._outline, self._runs)
        with promised(self._is_promised):
            return self._module(*unboxed(args))


class Split(_CoresSplit):  # type: ignore[misc]
    """Pieces and skinny collectives. The ranks agree once on entering them, not at each collective."""

    def __init__(self, pieces: Any, listing: list[str], groups: list[Any]) -> None:
        self.__dict__.update(pieces.__dict__)
        self._pieces, self._listing, self._groups = pieces, listing, groups
        self._graph: _native.Graph | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self._pieces, self._listing, self._groups)

    def __call__(self, *boxed: Any) -> Any:
        found = _backends(self._groups, unboxed(boxed))
        backends = [backend for backend in found if backend is not None]
        if len(backends) < len(found) or all(len(each.members) in (1, each.world.size) for each in backends):
            return self._pieces(*boxed)
        backends[0].prepare_graph()
        self._graph = self._graph or _native.Graph(self._listing, len(self._listing))
        natives, promise = [backend.native for backend in backends], _promise(backends)
        return backends[0].world.device.run_split(self._graph, natives, promise, lambda: self._pieces(*boxed))


@dataclasses.dataclass
class _Variant:
    """A fusable piece for one set of groups and layouts and, if it is dynamic, one set of sizes."""

    graph: _native.Graph
    fused: dict[str, Any] = dataclasses.field(default_factory=dict)
    newest: tuple[Any, str] = (None, "")
    """The replica groups of the last run, and their key in `fused`."""
    lifted: "tuple[Fusable, list[torch.Tensor]] | None" = None
    """The same piece with its constants as inputs, and those."""
    parts: Any = None
    """The piece cut in two at one collective."""
    split: Any = None
    """The piece cut at all of them."""
    is_reported: bool = False


class Fusable(_Artifact):  # type: ignore[misc]
    """Compute and collectives that run as one module if every rank has the same.

    If all ranks hold a graph here and they differ, they try again with the constants as inputs, and then with
    each half. So only the collectives near a real difference end up skinny.
    """

    def __init__(
        self,
        recipe: Recipe,
        groups: dict[int, Any],
        is_forward: bool,
        is_dynamic: bool,
        is_promised: bool,
        is_part: bool,
    ) -> None:
        """`groups` gives each collective's step its group: a name, or the input that holds it. One in a
        loop's body has a negative step. The whole that a piece `is_part` of has reported their difference."""
        super().__init__()
        self._recipe, self._groups, self._is_forward, self._is_dynamic = (
            recipe,
            groups,
            is_forward,
            is_dynamic,
        )
        self._distinct = list(dict.fromkeys(groups.values()))
        self._is_promised, self._is_part = is_promised, is_part
        self._variants = Recent[Any, _Variant]()

    def __reduce__(self) -> tuple[Any, ...]:
        flags = self._is_forward, self._is_dynamic, self._is_promised, self._is_part
        return Fusable, (self._recipe, self._groups, *flags)

    def _listing(self, args: Sequence[Any], backends: list[_backend.Backend]) -> list[str]:
        def alias(group: Any) -> str:
            return f"group {backends.index(backends[self._distinct.index(group)])}"

        def anonymous(index: int, group: Any) -> Any:
            step = self._recipe.steps[index]
            swapped = fx.node.map_aggregate(
                (step.args, step.kwargs), lambda value: alias(group) if value == group else value
            )
            return dataclasses.replace(step, args=swapped[0], kwargs=swapped[1])

        inputs = [f"input {index}: {_describe_input(value)}" for index, value in enumerate(args)]
        own = {index: anonymous(index, group) for index, group in self._groups.items() if index >= 0}
        nested = {group: alias(group) for index, group in self._groups.items() if index < 0}
        steps = self._recipe.lines(own, nested)
        return [*_options(self._is_forward), *inputs, *steps]

    def _compile_fused(
        self, args: Sequence[Any], tracing: dict[Any, list[list[int]]], world: _world.World
    ) -> Any:
        module = self._recipe.build()
        checks = _add_checks(module)
        _add_witness(module, world)
        state.tracing = tracing
        try:
            compiled = seams.compiler.StaticCompiler(debug=world.native.dump is not None)(
                module, list(args), self._is_forward
            )
        finally:
            state.tracing = None
        if world.native.dump is not None:
            for text in compiled.mlir_texts:
                world.native.dump_module("fused", text)
        return compiled, checks

    def __call__(self, *boxed: Any) -> Any:
        with promised(self._is_promised):
            return self._run(unboxed(boxed))

    @_signals.one_call
    def _run(self, args: Sequence[Any]) -> Any:
        variant, outputs = self._run_fused(args)
        if outputs is not None:
            return outputs
        graph, can_be_halved = variant.graph, min(self._groups) >= 0 and len(self._groups) > 1
        groups = [each.native for each in _backends(self._distinct, args) if each is not None]
        if (retry := graph.retry(groups, False, can_be_halved)) == "lifted":
            if variant.lifted is None:
                variant.lifted = self._lift(args)
            lifted, inputs = variant.lifted
            attempt, outputs = lifted._run_fused(
                [*constants.without_numbers(args), *inputs] if inputs else args
            )
            if outputs is not None:
                return outputs
            graph = attempt.graph
            retry = graph.retry(groups, True, can_be_halved)
        self._report(variant, graph)
        if retry == "halves":
            variant.parts = variant.parts or self._cut(args, sorted(self._groups)[len(self._groups) // 2])
            return _native.call_apart(functools.partial(variant.parts, list(args)))
        variant.split = variant.split or self._cut(args, None)
        return _native.call_apart(functools.partial(variant.split, list(args)))

    def _report(self, variant: _Variant, graph: _native.Graph) -> None:
        if self._is_part:
            return
        if variant.parts is None and variant.split is None:
            _native.Graph.count_split()
        if not variant.is_reported and (explanation := graph.explanation() or variant.graph.explanation()):
            variant.is_reported = True
            _threads.warn(explanation)

    def _lift(self, args: Sequence[Any]) -> "tuple[Fusable, list[torch.Tensor]]":
        module, backends = self._recipe.build(), _backends(self._distinct, args)
        inputs = constants.lift(module, args, [len(each.members) for each in backends if each is not None])
        return _fusable(module, self._is_forward, self._is_dynamic, self._is_promised, True), inputs

    def _cut(self, args: Sequence[Any], step: int | None) -> Any:
        """Splits off the collective at `step`, or else all."""
        module = self._recipe.build()
        for index, node in enumerate(module.graph.nodes):
            if index in self._groups:
                node.meta["custom"] = {
                    ANNOTATION: step not in (None, index),
                    nodes.PROMISED: self._is_promised,
                }
        pieces = Pieces(seams.compiler.StaticCompiler(), counts=False, fuses=step is not None, are_parts=True)
        return CoresCompiler(pieces)._compile_graph(module, list(args), self._is_forward)

    def _run_fused(self, args: Sequence[Any]) -> tuple[_Variant, Any]:
        """The outputs are `None` unless the ranks agree."""
        found = _backends(self._distinct, args)
        backends = [backend for backend in found if backend is not None]
        sizes = (
            [(value.shape, value.stride()) if torch.is_tensor(value) else value for value in args]
            if self._is_dynamic
            else []
        )
        layouts = [
            (index, repr(layout)) for index, value in enumerate(args) if (layout := _custom_layout(value))
        ]
        key = (*found, *layouts, *(size for size in sizes if isinstance(size, int | float | tuple)))
        ours = len(backends) == len(found)
        variant = self._variants.get(
            key,
            lambda: _Variant(
                _native.Graph(self._listing(args, backends) if ours else [], len(self._groups), self._is_part)
            ),
        )

        def run_fused(replica_groups: list[list[list[int]]]) -> list[Any]:
            if variant.newest[0] is not replica_groups:
                variant.newest = replica_groups, repr(replica_groups)
            layout = variant.newest[1]
            if layout not in variant.fused:
                world = backends[0].world
                tracing = dict(zip(backends, map(world.as_ranks, replica_groups), strict=True))
                with offload.apply():
                    variant.fused[layout] = self._compile_fused(args, tracing, world)
            compiled, checks = variant.fused[layout]
            *outputs, witness = compiled(*args)
            executor.note_witness(witness)
            return [outputs, checks]

        if not ours:
            return variant, None
        deferred.flush()
        for backend in backends:
            backend.prepare_graph()
        natives = [backend.native for backend in backends]
        results = backends[0].world.device.run_graph(variant.graph, natives, _promise(backends), run_fused)
        if results is None:
            return variant, None
        outputs, checks = results
        for may_drop, name in reversed(checks):
            backend = backends[self._distinct.index(name)]
            capacity.check_later(backend.native, backend.world.rank, outputs.pop(), may_drop)
        return variant, outputs


def _fusable(piece: fx.GraphModule, *flags: bool) -> Fusable:
    steps = enumerate(piece.graph.nodes)
    groups = {step: nodes.group_reference(node) for step, node in steps if nodes.is_collective(node)}
    groups |= {
        -number: nodes.group_of(node) for number, node in enumerate(nodes.nested_collectives(piece), 1)
    }
    return Fusable(Recipe(piece), groups, *flags)


class Pieces:
    """Stands in for the core's compiler, and passes on only the pieces with no collective."""

    def __init__(
        self,
        cores: Any,
        counts: bool,
        fuses: bool = True,
        are_parts: bool = False,
        outline: str | None = None,
    ) -> None:
        self._cores, self._counts, self._fuses = cores, counts, fuses
        self._are_parts, self._outline = are_parts, outline
        self.compilation_context, self._debug = cores.compilation_context, cores._debug

    def __call__(
        self, piece: fx.GraphModule, inputs: Sequence[Any], is_fwd: bool = True, **kwargs: Any
    ) -> Any:
        collectives = [node for node in piece.graph.nodes if nodes.is_collective(node)]
        nested = nodes.nested_collectives(piece) if self._fuses else []
        if not collectives and not nested:
            compiled = self._cores(piece, inputs, is_fwd=is_fwd, **kwargs)
            return AtOffsets(compiled, offsets) if (offsets := offsets_of(inputs)) else compiled
        if collectives and not nodes.is_marked(collectives[0]):
            (counts, self._counts), (outline, self._outline) = (self._counts, False), (self._outline, None)
            return Skinny(Recipe(piece), counts, nodes.is_promised(collectives), outline)
        is_dynamic = seams.compiler.has_dynamic_symints(inputs)
        return _fusable(piece, is_fwd, is_dynamic, nodes.is_promised(collectives), self._are_parts)
