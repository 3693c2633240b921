"""A call's tensors, laid out for the route that it takes."""

import math
from collections.abc import Iterator, Sequence

import torch

from tpu_dist._errors import ArgumentError

Side = torch.Tensor | list[torch.Tensor]
Slot = tuple[int, list[int], int | None, list[int], list[int]]
"""The item, the parameter's shape, the padded width of a part, and the elements of the parts given and taken."""

_SAME_BITS = {1: torch.uint8, 2: torch.int16}


def each(sides: Sequence[Side]) -> Iterator[torch.Tensor]:
    for side in sides:
        if isinstance(side, list):
            yield from side
        else:
            yield side


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """The values with no autograd history, a complex number as two."""
    tensor = tensor.data
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Like the other backends, this leaves autograd's version counter alone."""
    if tensor.is_complex() and not values.is_complex():
        values = torch.view_as_complex(values.reshape(*tensor.shape, 2).contiguous())
    elif values.shape != tensor.shape:
        values = values.reshape(tensor.shape)
    if tensor.is_inference():
        with torch.inference_mode():
            tensor.copy_(values)
    else:
        tensor.data.copy_(values)


def _select(flat: torch.Tensor, runs: list[tuple[int, int]], unit: int) -> torch.Tensor:
    """Joins runs of `(start, length)`. One that passes the end repeats the last elements, as padding.

    The runs are data, not part of a program, so a new pattern of the same size compiles nothing.
    """
    rows = flat.reshape(-1, unit)
    index = torch.cat([torch.arange(start // unit, (start + length) // unit) for start, length in runs])
    index = index.clamp_(max=len(rows) - 1).to(torch.int32).to(flat.device)
    # A compiler may widen a small float to move it, which changes a NaN.
    bits = _SAME_BITS.get(flat.element_size(), flat.dtype) if flat.is_floating_point() else flat.dtype
    return rows.view(bits).index_select(0, index).view(flat.dtype)


class Operands:
    """The extension calls `pack` for the device route, or `stage` for the host route."""

    def __init__(self, inputs: list[Side], outputs: list[Side]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._slots: Sequence[Slot] = ()
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []

    def device_type(self) -> str:
        """Where the tensors are. It refuses those that no route can take."""
        kinds = set()
        for tensor in each(self.inputs + self.outputs):
            if tensor.layout is not torch.strided:
                raise ArgumentError(f"tpu_dist takes dense tensors, not sparse ones ({tensor.layout})")
            kinds.add("cpu" if tensor.is_cpu else tensor.device.type)
        if len(kinds) > 1 or not kinds <= {"cpu", "tpu"}:
            raise ArgumentError(f"a call's tensors must be all on cpu or all on tpu, not on {sorted(kinds)}")
        return kinds.pop() if kinds else "tpu"

    def stage(self) -> tuple[list[Side], list[Side]]:
        """Contiguous host tensors in place of any others."""
        copies: dict[int, torch.Tensor] = {}

        def on_host(tensor: torch.Tensor, is_output: bool) -> torch.Tensor:
            if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
                return tensor
            if id(tensor) not in copies:
                copies[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                if not is_output:
                    copies[id(tensor)].copy_(tensor.data.cpu())
            if is_output:
                self._staged.append((tensor, copies[id(tensor)]))
            return copies[id(tensor)]

        def side(tensors: Side, is_output: bool) -> Side:
            if isinstance(tensors, list):
                return [on_host(tensor, is_output) for tensor in tensors]
            return on_host(tensors, is_output)

        return [side(one, False) for one in self.inputs], [side(one, True) for one in self.outputs]

    def unstage(self) -> None:
        for tensor, copy in self._staged:
            if tensor.numel():
                _write(tensor, copy.to(tensor.device))
        self._staged = []

    def pack(self, slots: Sequence[Slot]) -> list[torch.Tensor]:
        self._slots = slots
        return [self._pack(*slot) for slot in slots]

    def _pack(
        self, item: int, shape: list[int], width: int | None, given: list[int], _: list[int]
    ) -> torch.Tensor:
        side = self.inputs[item]
        if not any(given):
            like = _real(next(each([side, self.outputs[item]])))
            return torch.zeros(shape, dtype=like.dtype, device=like.device)
        if isinstance(side, list):
            values = torch.cat([_real(tensor).reshape(-1) for tensor in side if tensor.numel()])
        else:
            values = _real(side) if side.is_complex() or side.requires_grad else side
        if width is not None:
            runs = [(sum(given[:index]), width) for index in range(len(given))]
            values = _select(values, runs, math.gcd(width, *given))
        # The core hands a module the whole span of a view, not its elements.
        if values.storage_offset() or not values.is_contiguous():
            values = values.clone(memory_format=torch.contiguous_format)
        return values if list(values.shape) == shape else values.view(shape)

    def unpack(self, results: list[torch.Tensor]) -> None:
        for (item, _, width, _, taken), values in zip(self._slots, results, strict=False):
            if not any(taken):
                continue
            if width is not None:
                runs = [(index * width, count) for index, count in enumerate(taken)]
                values = _select(values, runs, math.gcd(width, *taken))
            side = self.outputs[item]
            if not isinstance(side, list):
                _write(side, values)
                continue
            for tensor, part in zip(side, values.reshape(-1).split(taken), strict=True):
                if tensor.numel():
                    _write(tensor, part)

    def pass_through(self, factor: float) -> None:
        """The result of any collective in a group of one."""
        for source, target in zip(each(self.inputs), each(self.outputs), strict=True):
            if (source is not target or factor != 1) and target.numel():
                _write(target, _real(source) if factor == 1 else _real(source) * factor)
