"""A call's tensors, laid out for the route that it takes."""

import math
from collections.abc import Iterator, Sequence

import torch

from tpu_dist import _autoload

Side = torch.Tensor | list[torch.Tensor]
Slot = tuple[int, list[int], int | None, list[int], list[int]]
"""The item, the parameter's shape, a part's padded width, and the sizes of the parts given and taken."""

_SAME_BITS = {1: torch.uint8, 2: torch.int16}


def each(sides: Sequence[Side]) -> Iterator[torch.Tensor]:
    for side in sides:
        if isinstance(side, list):
            yield from side
        else:
            yield side


def needs_staging(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """The values with no autograd history, a complex number as two."""
    tensor = tensor.data
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Small floats as integers, since a compiler may widen a float to move it, and so change a NaN."""
    small = tensor.is_floating_point() and tensor.element_size() in _SAME_BITS
    return tensor.view(_SAME_BITS[tensor.element_size()]) if small else tensor


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """`values` may be bits, or pairs of reals. Like the other backends, this is hidden from autograd."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return _write(tensor, values)
    target, dtype, shape = tensor.data, tensor.dtype, tensor.shape
    if dtype.is_complex and not values.is_complex():
        values = torch.view_as_complex(values.reshape(*shape, 2).contiguous())
    elif dtype.is_floating_point and dtype.itemsize in _SAME_BITS:
        if not (target.is_cpu or _is_whole(target)) and _autoload.is_virtual():
            return _write_into_view(target, _bits(values).reshape(shape))
        if values.dtype != dtype or not _is_whole(target):
            target, values = _bits(target), _bits(values)
    target.copy_(values if values.shape == shape else values.reshape(shape))


def _write_into_view(view: torch.Tensor, bits: torch.Tensor) -> None:
    """The core updates a view's base in the base's own type, and the virtual slice's engine then widens small
    floats, which changes NaNs and some fp8 values all over the base. Arithmetic gives a base of integers."""
    everything = _bits(view.as_strided([view.untyped_storage().nbytes() // view.itemsize], [1], 0))
    integers = everything | 0
    integers.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(bits)
    everything.copy_(integers)


def _select(flat: torch.Tensor, runs: list[tuple[int, int]], unit: int) -> torch.Tensor:
    """Joins runs of `(start, length)`. One that passes the end repeats the last elements, as padding.

    The runs are data, not part of a program, so a new pattern of the same size compiles nothing.
    """
    rows = flat.reshape(-1, unit)
    index = torch.cat([torch.arange(start // unit, (start + length) // unit) for start, length in runs])
    index = index.clamp_(max=len(rows) - 1).to(torch.int32).to(flat.device)
    return rows.index_select(0, index)


class Operands:
    """The extension calls `pack` and `unpack` for the device route, or `stage` for the host route."""

    is_watched = False
    """If not, the extension itself takes tensors that need no layout."""

    def __init__(self, inputs: list[Side], outputs: list[Side]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.is_source = False
        """The root of a broadcast, whose outputs are its inputs, and need no writing."""
        self._slots: Sequence[Slot] = ()
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []

    def stage(self) -> tuple[list[Side], list[Side]]:
        """Contiguous host tensors in place of any others."""
        copies: dict[int, torch.Tensor] = {}

        def on_host(tensor: torch.Tensor, is_output: bool) -> torch.Tensor:
            if not needs_staging(tensor):
                return tensor
            if id(tensor) not in copies:
                copies[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                if not is_output:
                    _bits(copies[id(tensor)]).copy_(_bits(tensor.data).cpu())
            if is_output and not self.is_source:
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
        # The core hands a module the whole span of a view, not its elements.
        if width is None and not isinstance(side, list) and _is_whole(side) and not side.is_complex():
            return side if list(side.shape) == shape and not side.requires_grad else side.data.view(shape)
        like = _real(next(each([side, self.outputs[item]])))
        if not any(given):
            return torch.zeros(shape, dtype=_bits(like).dtype, device=like.device).view(like.dtype)
        values = torch.cat([_bits(_real(tensor)).reshape(-1) for tensor in each([side]) if tensor.numel()])
        if width is not None:
            runs = [(sum(given[:index]), width) for index in range(len(given))]
            values = _select(values, runs, math.gcd(width, *given))
        return values.view(shape).view(like.dtype)

    def unpack(self, results: list[torch.Tensor]) -> None:
        for (item, _, width, _, taken), values in zip(self._slots, results, strict=False):
            if not any(taken):
                continue
            if width is not None:
                runs = [(part * width, count) for part, count in enumerate(taken)]
                values = _select(_bits(values), runs, math.gcd(width, *taken))
            side = self.outputs[item]
            if not isinstance(side, list):
                _write(side, values)
                continue
            for tensor, part in zip(side, _bits(values).reshape(-1).split(taken), strict=True):
                if tensor.numel():
                    _write(tensor, part)

    def pass_through(self, factor: float) -> None:
        """The result of any collective in a group of one."""
        for source, target in zip(each(self.inputs), each(self.outputs), strict=True):
            if (source is not target or factor != 1) and target.numel():
                _write(target, _real(source) if factor == 1 else _real(source) * factor)
