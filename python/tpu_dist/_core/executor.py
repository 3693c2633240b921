"""Runs our modules on the core: each as an executable of its own, or fused in an eager `spmd_safe` region."""

import contextlib
import functools
import hashlib
import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tpu_dist._core import deferred, device_spans, events, offload, seams, stopwatch, witnesses
from tpu_dist._errors import DistBackendError
from tpu_dist._native import Runner, lower_copy
from tpu_dist._regions import guard, open_in, state

_KERNEL = "tpu_dist_collective"
_finished = False


class _Newest(threading.local):
    witness: torch.Tensor | None = None
    """Of this thread's newest launch, until it has an event."""
    event: events.Event


_newest = _Newest()


@functools.lru_cache(maxsize=4096)
def _default_layout(dtype: torch.dtype, shape: torch.Size) -> Any:
    return seams.mlir.get_default_layout(dtype, shape)


@functools.cache
def _layout_questions() -> tuple[Any, Any]:
    return seams.sync.is_materialized, seams.mlir.get_device_layout_if_materialized


def custom_layout(tensor: torch.Tensor) -> Any:
    """The tensor's layout on the device, if it is not the default. Only a copy from the host has another,
    and asking about a tensor that is yet to be computed would wait for its launch."""
    is_materialized, get_layout = _layout_questions()
    layout = is_materialized(tensor) and get_layout(tensor)
    return layout if layout and layout != _default_layout(tensor.dtype, tensor.shape) else None


class Program:
    def __init__(self, text: str, outputs: list[tuple[str, list[int]]]) -> None:
        self._text, self._outputs = text, outputs
        self.runner: Runner | None = None
        """From the first launch on. The extension then launches it itself."""
        dtype, shape = outputs[0]
        self.needs_witness = math.prod(shape) * getattr(torch, dtype).itemsize > witnesses.MOST_BYTES

    @functools.cached_property
    def _kernel(self) -> tuple[str, list[torch.Tensor]]:
        key = hashlib.sha256(self._text.encode()).hexdigest()
        if not seams.kernels.lookup_custom_kernel(_KERNEL, key):
            seams.kernels.register_custom_kernel(_KERNEL, key, serialized_mlir_module=self._text)
        return key, [
            torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for dtype, shape in self._outputs
        ]

    def call(self, inputs: list[torch.Tensor], device_ids: Sequence[int] = ()) -> list[torch.Tensor]:
        """The module as one operation of whatever graph the core is building, on this device assignment."""
        key, like = self._kernel
        return list(
            seams.kernels.call_custom_kernel(
                _KERNEL, key, inputs=inputs, output_shapes=like, device_assignment=device_ids
            )
        )

    def _compile(self, inputs: list[torch.Tensor]) -> Runner:
        """Only a traced graph goes through the core's caches, which ranks share and restarts keep."""
        seams.modes._push_eager_mode(seams.modes.INTERNAL_COMPILE_FX_GRAPH)
        try:
            parameters = [seams.mlir.placeholder(tensor.shape, tensor.dtype) for tensor in inputs]
            name = self._text.split(maxsplit=2)[1].removeprefix("@")
            results = self.call(parameters)
            if self.needs_witness:
                results.append(torch.ones(1, dtype=torch.int32, device="tpu"))
            with offload.apply():
                compiled = seams.mlir.traverse_and_compile(results, parameters, module_name=name)
        finally:
            seams.modes._pop_eager_mode()
        layouts = [_default_layout(tensor.dtype, tensor.shape) for tensor in inputs]
        return Runner(seams.mlir.make_compiled_runner(compiled.executable), layouts, *_layout_questions())

    def launch(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """The module alone. Nothing of the rank's own can be folded into it, whatever the eager mode.

        If it needs a witness, that is its last result.
        """
        if self.runner is None:
            self.runner = self._compile(inputs)
        return self.runner.launch(inputs)


@functools.lru_cache(maxsize=1024)
def copier(dtype: torch.dtype, shape: torch.Size) -> Program:
    """Copies a tensor's bits into a new buffer."""
    program = Program(*lower_copy(str(dtype).removeprefix("torch."), shape))
    program.needs_witness = False
    return program


def is_bounded(tensor: torch.Tensor) -> bool:
    """Whether the core's `mark_dynamic` has made its buffer larger than its shape.

    Asking launches what is deferred, so it is done only in a program that has imported that function.
    """
    may_be = "torch_tpu._internal.dynamism" in sys.modules and tensor.numel()
    return bool(may_be and seams.dynamism.get_dynamism_info(tensor))


def finds_bounded(operands: Iterable[torch.Tensor]) -> bool:
    """It does not ask in a region, which that would cut. There the core refuses them at the launch."""
    return not state.depth and any(map(is_bounded, operands))


def note_witness(witness: torch.Tensor) -> None:
    """Gives the next event a small result of the launch that this thread has just made."""
    _newest.witness = witness


def drain() -> None:
    # Asking for the device would start a runtime that has not started.
    if not _finished and seams.device_ops._is_initialized():
        # A launch that failed has finished too, and its reader gets the error.
        with contextlib.suppress(RuntimeError):
            seams.device_ops._synchronize_device(seams.device_ops._get_current_device_id(), True)


def finish() -> None:
    """The core is about to shut down, and must not be called after that."""
    global _finished
    drain()
    if not _finished and seams.device_ops._is_initialized() and not seams.device_ops._is_in_bad_fork():
        events.end()
        witnesses.end()
        stopwatch.end()
    _finished = True


class Executor:
    """The extension calls these methods, under the `Executor` trait's contract."""

    compile = Program
    finds_bounded = staticmethod(finds_bounded)
    drain = staticmethod(drain)

    def __init__(self, size: int, device_ids: Callable[[], list[int]]) -> None:
        """`device_ids` gives each rank's, once the runtime has started."""
        self._size, self._device_ids = size, device_ids
        self._latest = events.Event(None)
        self.witnesses = witnesses.Witnesses()
        self.get_mode, self.tracing_mode = seams.modes._get_eager_mode, seams.modes.INTERNAL_COMPILE_FX_GRAPH

    def position(self) -> int:
        ids, size = list(seams.distributed.all_global_device_ids()), self._size
        if len(ids) != size:
            raise DistBackendError(
                f"the job has {size} ranks and {len(ids)} devices; run one rank per device"
            )
        return ids.index(seams.distributed.global_device_id())

    def upload(self, dtype: str, shape: list[int], data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).reshape(shape).to("tpu")

    def fuse(self, program: Program, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """A module has one device assignment. It is rank order for the core's collectives and for Pallas."""
        return program.call(inputs, self._device_ids())

    def run(self, program: Program, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if state.depth:
            results = self.fuse(program, inputs)
            witness = results[0].view(-1)[:1].clone() if program.needs_witness else results[0]
            deferred.region.launches.append((events.Event(witness), [*results, witness]))
            return results
        results = program.launch(inputs)
        _newest.witness = results.pop() if program.needs_witness else results[0]
        return results

    def record_event(self) -> torch.Tensor | Callable[[], bool]:
        """The witness of this thread's newest launch, or else a test for all work so far."""
        witness, _newest.witness = _newest.witness, None
        if witness is not None:
            return witness
        if deferred.region.launches:
            _newest.event = deferred.region.launches[-1][0]
            return _newest.event.query
        with guard:
            # With no launch of its own, as for a barrier, this thread must not cut another's region.
            if open_in <= {threading.get_ident()}:
                self._latest = events.Event(None)
                events.record(self._latest)
            _newest.event = self._latest
        return _newest.event.query

    def watch(self) -> Callable[[], bool]:
        """For the caller's own waits, which may cut a region."""
        event = _newest.event

        def has_finished() -> bool:
            deferred.flush()
            return event.query()

        return has_finished

    @functools.cached_property
    def _marker(self) -> tuple[Program, torch.Tensor]:
        return copier(torch.int32, torch.Size([1])), self.upload("int32", [1], bytes(4))

    def mark(self) -> torch.Tensor:
        """Launches a tiny module, whose result is ready once the device has come so far."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            program, operand = self._marker
            return program.launch([operand])[0]

    def notify(self, is_after: bool, has_witness: bool, name: str | None, action: Callable[[], None]) -> None:
        """A region's collectives are not timed, and a launch would cut it."""
        # If the device has failed, or Python refuses a thread as it exits, the call is only not timed.
        with guard, contextlib.suppress(RuntimeError):
            if open_in or _finished:
                return
            result = self.witnesses.newest() if has_witness else self.mark()
            ends = [device_spans.begin(name, is_after)] if name and device_spans.are_wanted() else []
            stopwatch.when_ready(result, action, *ends)

    def refuse_tracing(self, name: str) -> None:
        if self.get_mode() == self.tracing_mode:
            raise DistBackendError(
                f"{name} is called in the body of a compiled loop or branch, or in a graph that "
                "torch.compile did not make, where it cannot be checked or split off. Call it in the "
                "function that torch.compile gets, or outside that function"
            )
