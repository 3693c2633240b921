"""Collectives under `torch.compile`.

The core cuts a graph into pieces at its collectives, except at those marked as safe. It compiles the pieces
of pure compute as usual. A lone collective is made eagerly each time, between them, with every check and both
routes. A piece that holds marked collectives is compiled only once the ranks have agreed on it.

So no group, layout or verdict is ever baked into what `torch.compile` caches.
"""

import dataclasses
import functools
import importlib.metadata
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tpu_dist import _backend, _native, _world
from tpu_dist._core import executor, seams
from tpu_dist._core.recipes import Recipe, Ref, describe
from tpu_dist._regions import ANNOTATION, state

_functional = torch.ops._c10d_functional
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_DIST_VIRTUAL")
_CoresCompiler: Any = seams.split_compiler.SplitCompiler
_Artifact: Any = seams.compiler.CompiledArtifact


def _is_collective(node: fx.Node) -> bool:
    return node.op == "call_function" and bool(seams.collective_ops.is_collective_op(node.target))


def _is_marked(node: fx.Node) -> bool:
    return bool(node.meta.get("custom", {}).get(ANNOTATION))


def _argument(node: fx.Node, name: str) -> Any:
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(name)


def _can_fuse(node: fx.Node) -> bool:
    """Whether its module is the same on every rank: it has no root, no peer and no uneven splits."""
    name = getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]
    if name == "all_to_all_single":
        sizes = [*_argument(node, "output_split_sizes"), *_argument(node, "input_split_sizes")]
        return all(isinstance(size, int) and size == sizes[0] for size in sizes)
    if str(_argument(node, "reduce_op")) == "premul_sum":
        return False
    return name.startswith(("all_reduce", "all_gather", "reduce_scatter", "shard_dim_alltoall"))


@functools.cache
def _versions() -> str:
    packages = ("tpu-dist", "torch", "torch-tpu", "libtpu")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def _options(is_forward: bool) -> list[str]:
    names = sorted(
        name for name in os.environ if name in _COMPILER_VARIABLES or name.startswith("TORCH_TPU_INTERNAL")
    )
    return [
        _versions(),
        f"forward={is_forward} matmul={torch.get_float32_matmul_precision()}",
        f"excess precision={seams.device_ops._get_allow_excess_precision()}",
        *(f"{name}={os.environ[name]}" for name in names),
    ]


def _describe_input(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        layout = seams.mlir.get_device_layout_if_materialized(value) if value.device.type == "tpu" else None
        default = layout is None or layout == seams.mlir.get_default_layout(value.dtype, value.shape)
        place = f"strides {list(value.stride())} offset {value.storage_offset()}"
        return f"{value.dtype}{list(value.shape)} on {value.device.type}, {place}{'' if default else layout}"
    return (
        type(value).__name__
        if isinstance(value, torch.distributed.ProcessGroup | torch.Generator)
        else describe(value)
    )


def _unboxed(args: tuple[Any, ...]) -> Sequence[Any]:
    return args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args


class Skinny(_Artifact):  # type: ignore[misc]
    """One collective between compiled pieces. `counts` is set on the first of a graph."""

    def __init__(self, recipe: Recipe, counts: bool) -> None:
        super().__init__()
        self._recipe, self._counts, self._uncounted = recipe, counts, counts
        self._module = recipe.build()

    def __reduce__(self) -> tuple[Any, ...]:
        return Skinny, (self._recipe, self._counts)

    def __call__(self, *args: Any) -> Any:
        if self._uncounted:
            self._uncounted = False
            _native.Graph.count_split()
        before, state.lockstep = state.lockstep, True
        try:
            return self._module(*_unboxed(args))
        finally:
            state.lockstep = before


@dataclasses.dataclass
class _Variant:
    """A fusable piece for one set of groups and, if it is dynamic, one set of sizes."""

    graph: _native.Graph
    fused: dict[str, Any] = dataclasses.field(default_factory=dict)
    split: Any = None


class Fusable(_Artifact):  # type: ignore[misc]
    """Compute and collectives that run as one module if every rank has the same."""

    def __init__(self, recipe: Recipe, groups: dict[int, Any], is_forward: bool, is_dynamic: bool) -> None:
        """`groups` gives each collective's step its group: a name, or the input that holds it."""
        super().__init__()
        self._recipe, self._groups, self._is_forward, self._is_dynamic = (
            recipe,
            groups,
            is_forward,
            is_dynamic,
        )
        self._distinct = list(dict.fromkeys(groups.values()))
        self._variants: dict[Any, _Variant] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusable, (self._recipe, self._groups, self._is_forward, self._is_dynamic)

    def _listing(self, args: Sequence[Any], backends: list[_backend.Backend]) -> list[str]:
        def anonymous(index: int, group: Any) -> Any:
            step, number = self._recipe.steps[index], backends.index(backends[self._distinct.index(group)])
            swapped = fx.node.map_aggregate(
                (step.args, step.kwargs), lambda value: f"group {number}" if value == group else value
            )
            return dataclasses.replace(step, args=swapped[0], kwargs=swapped[1])

        inputs = [f"input {index}: {_describe_input(value)}" for index, value in enumerate(args)]
        steps = self._recipe.lines({index: anonymous(index, group) for index, group in self._groups.items()})
        return [*_options(self._is_forward), *inputs, *steps]

    def _compile_fused(
        self, args: Sequence[Any], tracing: dict[Any, list[list[int]]], world: _world.World
    ) -> Any:
        state.tracing = tracing
        try:
            compiled = seams.compiler.StaticCompiler(debug=world.native.dump is not None)(
                self._recipe.build(), list(args), self._is_forward
            )
        finally:
            state.tracing = None
        if world.native.dump is not None:
            for text in compiled.mlir_texts:
                world.native.dump_module("fused", text)
        return compiled

    def __call__(self, *boxed: Any) -> Any:
        args = _unboxed(boxed)
        found = [
            _backend.backend_of(args[group.index] if isinstance(group, Ref) else group)
            for group in self._distinct
        ]
        backends = [backend for backend in found if backend is not None]
        sizes = (
            [(value.shape, value.stride()) if torch.is_tensor(value) else value for value in args]
            if self._is_dynamic
            else []
        )
        key = (*found, *(size for size in sizes if isinstance(size, int | float | tuple)))
        ours = len(backends) == len(found)
        if key not in self._variants:
            self._variants[key] = _Variant(
                _native.Graph(self._listing(args, backends) if ours else [], len(self._groups))
            )
        variant = self._variants[key]

        def run_fused(replica_groups: list[list[list[int]]]) -> list[Any]:
            layout = repr(replica_groups)
            if layout not in variant.fused:
                variant.fused[layout] = self._compile_fused(
                    args, dict(zip(backends, replica_groups, strict=True)), backends[0].world
                )
            return [variant.fused[layout](*args)]

        if ours:
            executor.flush()
            for backend in backends:
                backend.prepare()
            results = backends[0].world.device.run_graph(
                variant.graph, [backend.native for backend in backends], run_fused
            )
            if results is not None:
                return results[0]
        if variant.split is None:
            pieces = _Pieces(seams.compiler.StaticCompiler(), counts=False)
            variant.split = _CoresCompiler(pieces)._compile_graph(
                self._recipe.build(), list(args), self._is_forward
            )
        return variant.split(list(args))


class _Pieces:
    """Stands in for the core's compiler, and passes on only the pieces with no collective."""

    def __init__(self, cores: Any, counts: bool) -> None:
        self._cores, self._counts = cores, counts
        self.compilation_context, self._debug = cores.compilation_context, cores._debug

    def __call__(
        self, piece: fx.GraphModule, inputs: Sequence[Any], is_fwd: bool = True, **kwargs: Any
    ) -> Any:
        nodes = list(piece.graph.nodes)
        collectives = [node for node in nodes if _is_collective(node)]
        if not collectives:
            return self._cores(piece, inputs, is_fwd=is_fwd, **kwargs)
        if not _is_marked(collectives[0]):
            counts, self._counts = self._counts, False
            return Skinny(Recipe(piece), counts)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        named = {nodes.index(node): _argument(node, "group_name") for node in collectives}
        groups = {
            index: Ref(placeholders.index(group)) if isinstance(group, fx.Node) else group
            for index, group in named.items()
        }
        return Fusable(Recipe(piece), groups, is_fwd, seams.compiler.has_dynamic_symints(inputs))


class Compiler(_CoresCompiler):  # type: ignore[misc]
    def execute_pre_grad_passes(self, graph: fx.GraphModule) -> None:
        """Runs before the cache is asked, whose key knows nothing of backends, handshakes or regions."""
        super().execute_pre_grad_passes(graph)
        tag = torch.compiler.config.cache_key_tag.partition("|tpu_dist ")[0]
        if _world.current is not None:
            marked = [index for index, node in enumerate(graph.graph.nodes) if _is_marked(node)]
            tag += f"|tpu_dist {_native.VERSION} {_fuses_all()} {marked}"
        torch.compiler.config.cache_key_tag = tag
        self._fuses_all = _fuses_all()

    def __call__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        is_fwd: bool = True,
        module_name: str | None = None,
    ) -> Any:
        collectives = [node for node in graph.graph.nodes if _is_collective(node)]
        if _world.current is None or not collectives:
            return super().__call__(graph, inputs, is_fwd, module_name)
        for node in collectives:
            fuse = (self._fuses_all or _is_marked(node)) and _can_fuse(node)
            node.meta["custom"] = {**node.meta.get("custom", {}), ANNOTATION: fuse}
        pieces = _Pieces(self.base_compiler, counts=not any(map(_is_marked, collectives)))
        return _CoresCompiler(pieces)._compile_graph(graph, inputs, is_fwd, module_name=module_name)


def _fuses_all() -> bool:
    return _world.current is not None and (_world.current.native.handshake != "off" or state.depth > 0)


def take_over_compiler() -> None:
    seams.split_compiler.SplitCompiler = Compiler
    seams.collective_ops.COLLECTIVE_OPS += (
        _functional.isend,
        _functional.irecv,
        _functional.batch_p2p_ops,
        torch.ops._dtensor.shard_dim_alltoall,
    )
