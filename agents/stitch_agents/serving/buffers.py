"""Keeps what a graph appends to, as it does to a key-value cache, in buffers with room to spare.

The caller gets views of their live parts, where eager PyTorch gives new tensors. Only their strides
may tell the two apart. So a call appends in place only to views that were the last to be handed
out, and only if no other tensor shares their memory. One that the caller still holds afterwards is
given memory of its own. Anything else, such as a cache that was reordered, cropped or copied, is
first copied into new buffers.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stitch_agents.serving.summary import thread
from stitch_compiler.frontends.dynamo.growth import Growth

GRANULE = 128
"""Capacities are multiples of it, so that few sets of sizes come up."""
_users = torch._C._storage_Use_Count


def capacity_for(length: int) -> int:
    return -(-(length + length // 8 + GRANULE // 2) // GRANULE) * GRANULE


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _zeros(inputs: Sequence[Any], axes: Mapping[int, int], size: int) -> list[torch.Tensor]:
    made = [inputs[n].new_empty(_resized(inputs[n].shape, axis, size)) for n, axis in axes.items()]
    if made:
        torch._foreach_zero_(made)
    return made


class Buffers:
    """Those of one cache. They go when the views that were last handed out do."""

    def __init__(self, growth: Growth, inputs: Sequence[Any], numbers: Sequence[int]) -> None:
        self.growth, self._length = growth, numbers[0]
        self._capacity = capacity_for(self._length + growth.appended)
        self._buffers = _zeros(inputs, growth.buffers, self._capacity)
        self._padded = _zeros(inputs, growth.padded, self._capacity)
        self._numbers = [self._buffers[0].new_empty((), dtype=torch.int64) for _ in numbers]
        self._storages = [buffer.untyped_storage()._cdata for buffer in self._buffers]
        self._sole_users = [_users(storage) + 1 for storage in self._storages]
        self._addresses = [buffer.data_ptr() for buffer in self._buffers]
        self._strides = [buffer.stride() for buffer in self._buffers]
        self._forms = [
            (buffer.shape, axis)
            for buffer, axis in zip(self._buffers, growth.buffers.values(), strict=True)
        ]
        self._shapes: list[tuple[int, ...]] = []
        self.watch: weakref.ref[torch.Tensor] | None = None
        self.stand_ins = dict(zip(growth.buffers, self._buffers, strict=True))
        """For the module's arguments, by their positions."""
        self.stand_ins |= zip(growth.padded, self._padded, strict=True)
        self.stand_ins |= enumerate(self._numbers, len(inputs))
        torch._foreach_copy_(self.views(0), [inputs[position] for position in growth.buffers])

    def can_append_to(self, olds: Sequence[torch.Tensor]) -> bool:
        return (
            self._length + self.growth.appended <= self._capacity
            and [*map(torch.Tensor.data_ptr, olds)] == self._addresses
            and [*map(torch.Tensor.size, olds)] == self._shapes
            and [*map(torch.Tensor.stride, olds)] == self._strides
            and [*map(_users, self._storages)] == self._sole_users
        )

    def takes(self, inputs: Sequence[Any]) -> bool:
        """Whether the other axes of what is padded are as before."""
        return all(
            _resized(inputs[position].shape, axis, self._capacity) == padded.shape
            for padded, (position, axis) in zip(
                self._padded, self.growth.padded.items(), strict=True
            )
        )

    def fill(self, inputs: Sequence[Any], numbers: Sequence[int]) -> None:
        total = self._length + self.growth.appended
        for padded, (position, axis) in zip(self._padded, self.growth.padded.items(), strict=True):
            padded.narrow(axis, 0, total).copy_(inputs[position])
        self.set_numbers(numbers)

    def set_numbers(self, numbers: Sequence[int]) -> None:
        for scalar, number in zip(self._numbers, numbers, strict=True):
            scalar.fill_(number)

    @property
    def room(self) -> int:
        return self._capacity - self._length

    def extend_padded(self, value: int) -> None:
        """To their ends, since the program reads only as far as the length."""
        for padded, axis in zip(self._padded, self.growth.padded.values(), strict=True):
            padded.narrow(axis, self._length, self.room).fill_(value)

    def views(self, appended: int) -> list[torch.Tensor]:
        """Of the live parts, now that they are longer by so much."""
        self._length += appended
        shapes = {form: _resized(*form, self._length) for form in {*self._forms}}
        self._shapes = [*map(shapes.__getitem__, self._forms)]
        return [*map(torch.Tensor.as_strided, self._buffers, self._shapes, self._strides)]


class Caches:
    """The buffers of all the caches that one graph is appending to."""

    def __init__(self, growth: Growth) -> None:
        self._growth = growth
        self._by_address: dict[int, Buffers] = {}

    def buffers_for(
        self, inputs: Sequence[Any], superseded: list[weakref.ref[torch.Tensor]]
    ) -> Buffers:
        """Ready for the call. If they are the inputs' own, those are added to `superseded`."""
        olds = [inputs[position] for position in self._growth.buffers]
        numbers = self._growth.numbers(inputs, 0)
        buffers = self._by_address.get(olds[0].data_ptr())
        if buffers and buffers.can_append_to(olds) and buffers.takes(inputs):
            superseded += map(weakref.ref, olds)
        else:
            buffers = Buffers(self._growth, inputs, numbers)
        buffers.fill(inputs, numbers)
        return buffers

    def grown(self, buffers: Buffers, calls: int = 1) -> list[torch.Tensor]:
        """The caller's new tensors, once the program has appended."""
        views, known = buffers.views(self._growth.appended * calls), self._by_address
        address = views[0].data_ptr()
        known[address] = buffers
        buffers.watch = weakref.ref(views[0], lambda _: known.pop(address, None))
        if thread.is_generating or thread.catching_up:
            thread.views = [*map(weakref.ref, views)]
        return views


def separate(superseded: Sequence[weakref.ref[torch.Tensor]]) -> None:
    """Give those that someone still holds memory of their own, as they have in eager PyTorch."""
    for reference in superseded:
        if (tensor := reference()) is not None:
            tensor.data = tensor.clone(memory_format=torch.contiguous_format)
