"""Runs our modules on the core: each as an executable of its own, or fused in an eager `spmd_safe` region."""

import contextlib
import functools
import hashlib
import threading
from typing import Any

import torch

from tpu_dist import _world
from tpu_dist._core import seams
from tpu_dist._errors import DistBackendError
from tpu_dist._regions import state

_KERNEL = "tpu_dist_collective"
_finished = False


class _Region(threading.local):
    def __init__(self) -> None:
        self.results: list[torch.Tensor] = []
        """Of the collectives that the core has yet to launch. It would drop one whose result is unused."""


_region = _Region()


class Program:
    def __init__(self, text: str, outputs: list[tuple[str, list[int]]]) -> None:
        self._text, self._outputs = text, outputs

    @functools.cached_property
    def executable(self) -> Any:
        """The module alone. Nothing of the rank's own can be folded into it, whatever the eager mode."""
        return seams.mlir.compile_mlir(seams.mlir.parse_mlir_text(self._text))

    @functools.cached_property
    def _kernel(self) -> tuple[str, list[torch.Tensor]]:
        key = hashlib.sha256(self._text.encode()).hexdigest()
        if not seams.kernels.lookup_custom_kernel(_KERNEL, key):
            seams.kernels.register_custom_kernel(_KERNEL, key, serialized_mlir_module=self._text)
        return key, [
            torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for dtype, shape in self._outputs
        ]

    def call(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """The module as one operation of whatever graph the core is building."""
        key, like = self._kernel
        return list(seams.kernels.call_custom_kernel(_KERNEL, key, inputs=inputs, output_shapes=like))


def flush() -> None:
    """Launches the open region's collectives, with the compute around them."""
    results, _region.results = _region.results, []
    if results:
        if _world.current is not None and _world.current.native.dump is not None:
            _world.current.native.dump_module("fused", seams.sync.computation_mlir(*results))
        seams.sync.synchronize(results, wait=False)


def drain() -> None:
    if not _finished:
        # A launch that failed has finished too, and its reader gets the error.
        with contextlib.suppress(RuntimeError):
            seams.device_ops._synchronize_device(seams.device_ops._get_current_device_id(), True)


def finish() -> None:
    """The core is about to shut down, and must not be called after that."""
    global _finished
    drain()
    _finished = True


class Executor:
    """The extension calls these methods, under the `Executor` trait's contract."""

    compile = Program
    drain = staticmethod(drain)

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size

    def position(self) -> int:
        ids = list(seams.distributed.all_global_device_ids())
        if len(ids) != self._world_size:
            raise DistBackendError(
                f"the job has {self._world_size} ranks and {len(ids)} devices; run one rank per device"
            )
        return ids.index(seams.distributed.global_device_id())

    def upload(self, dtype: str, shape: list[int], data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).reshape(shape).to("tpu")

    def run(self, program: Program, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if not state.depth:
            return list(seams.mlir.execute(program.executable, inputs))
        results = program.call(inputs)
        _region.results += results
        return results

    def is_ready(self, result: torch.Tensor) -> bool:
        flush()
        return bool(seams.sync.is_materialized(result))

    def refuse_tracing(self, name: str) -> None:
        if seams.modes._get_eager_mode() == seams.modes.INTERNAL_COMPILE_FX_GRAPH:
            raise DistBackendError(
                f"{name} is called from inside an operator of a compiled graph, where it cannot be "
                "checked or split off. Call it in the compiled function itself, or outside that function"
            )


def take_over_regions() -> None:
    """Both `spmd_safe`s come through the core's two functions, which know only its own process group."""
    cores_enter, cores_exit = (
        seams.distributed.enter_spmd_safe_region,
        seams.distributed.exit_spmd_safe_region,
    )

    def enter() -> None:
        if not state.depth:
            # Work from before the region may differ between ranks, and must not be fused into it.
            seams.sync.synchronize(None, wait=False)
            seams.modes._push_eager_mode(seams.modes.DEFER_AND_FUSE)
        cores_enter()
        state.depth += 1

    def leave() -> None:
        state.depth -= 1
        cores_exit()
        if not state.depth:
            try:
                flush()
                seams.sync.synchronize(None, wait=False)
            finally:
                seams.modes._pop_eager_mode()

    seams.distributed.enter_spmd_safe_region, seams.distributed.exit_spmd_safe_region = enter, leave
