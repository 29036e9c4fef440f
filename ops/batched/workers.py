"""One device's share of a batch. A worker reports each chunk as it ends."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..boxes import Box
from ..device import is_dry
from . import arrays
from .arrays import HOST, Array, Item
from .routines import NO_FAILURE, Routine, Tensors, first_failure

Report = tuple[int, int]  # matrices done since the last report, and a failure or NO_FAILURE
Worker = Generator[Report, None, None]


@dataclass(frozen=True)
class Work:
    """A routine, and the whole batch's operands and outputs, which are all on the device `home`."""

    routine: Routine
    operands: Sequence[Array]
    outputs: Sequence[Array]
    batch_dims: int
    home: torch.device

    def items(self, batches: Iterable[Array]) -> list[Item]:
        return [Item.of(batch, self.batch_dims) for batch in batches]

    def run(
        self, chunk: Tensors, box: Box, out: Tensors | None = None
    ) -> tuple[Tensors, torch.Tensor | None]:
        results, status = self.routine.run(chunk, out)
        if status is None or is_dry(status.device):
            return results, None
        return results, first_failure(status, chunk[0].shape[: self.batch_dims], box.start)


def in_place(work: Work, chunks: Iterable[Box], watched: bool) -> Worker:
    """Work on the device that holds the data. Unless `watched`, wait for a GPU only to learn of failures."""
    earliest = None
    for box in chunks:
        failure = _in_place_chunk(work, box)
        if failure is not None:
            earliest = failure if earliest is None else earliest.minimum(failure)
        if watched and work.home.type == "cuda":
            torch.cuda.current_stream(work.home).synchronize()
        yield box.size, int(earliest) if earliest is not None and (watched or earliest.is_cpu) else NO_FAILURE
    yield 0, NO_FAILURE if earliest is None else int(earliest)


def _in_place_chunk(work: Work, box: Box) -> torch.Tensor | None:
    chunk = [_as_tensor(operand[box.slices], work.batch_dims) for operand in work.operands]
    places = [output[box.slices] for output in work.outputs]
    tensors = [place for place in places if isinstance(place, torch.Tensor)]
    if len(tensors) == len(places):
        return work.run(chunk, box, tensors)[1]
    results, failure = work.run(chunk, box)
    for place, result in zip(places, results, strict=True):
        arrays.copy(place, result)
    return failure


def _as_tensor(array: Array, batch_dims: int) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    source = arrays.distinct(array, batch_dims)
    tensor = Item.of(source, batch_dims).empty(source.shape[:batch_dims], HOST)
    arrays.copy(tensor, source)
    return tensor.expand(array.shape)


class _Slot:
    """The buffers and events of one chunk in flight."""

    def __init__(self, work: Work, device: torch.device, capacity: int) -> None:
        self.inputs = [item.buffer(capacity, device) for item in work.items(work.operands)]
        self.staged_inputs = [_staging(work, operand, capacity) for operand in work.operands]
        self.staged_outputs = [_staging(work, output, capacity) for output in work.outputs]
        self.failure = torch.full((), NO_FAILURE, device=HOST, pin_memory=True)
        self.uploaded, self.computed, self.downloaded = (torch.cuda.Event() for _ in range(3))
        self.chunk: list[torch.Tensor] = []
        self.held: object = None  # results live until they are downloaded, so they need no record_stream
        self.deliveries: list[tuple[Array, torch.Tensor]] = []


def _staging(work: Work, array: Array, capacity: int) -> torch.Tensor | None:
    """A pinned buffer, unless copies can reach `array` without holding up the host."""
    if work.home.type == "cuda" or (
        isinstance(array, torch.Tensor) and array.is_contiguous() and array.is_pinned()
    ):
        return None
    return Item.of(array, work.batch_dims).buffer(capacity, HOST, pinned=True)


class Pipeline:
    """Works on a GPU away from the data: chunk i + 1 goes up and i - 1 comes down while i is computed.

    The computing stays on the caller's stream, since cuBLAS keeps a workspace for each stream that it sees.
    The device holds two chunks of operands, two of results and one of temporaries.
    """

    def __init__(self, work: Work, device: torch.device, capacity: int) -> None:
        self.work = work
        self.slots = [_Slot(work, device, capacity) for _ in range(2)]
        self.computing = torch.cuda.current_stream(device)
        # A copy between GPUs is ordered with the current streams of both.
        ends = [end for end in (work.home, device) if end.type == "cuda"]
        self.up, self.down = ([torch.cuda.Stream(end) for end in ends] for _ in range(2))
        for stream in self.up + self.down:
            stream.wait_stream(torch.cuda.current_stream(stream.device))

    def run(self, chunks: Iterable[Box]) -> Worker:
        steps = zip(chunks, itertools.cycle(self.slots))
        uploaded = computed = None
        try:
            for step in itertools.chain(steps, [None, None]):
                if step is not None:
                    self._upload(*step)
                if uploaded is not None:
                    self._compute(*uploaded)
                if computed is not None:
                    yield self._retire(*computed)
                uploaded, computed = step, uploaded
        finally:  # no copy may outlive its buffers
            for stream in self.up + self.down:
                stream.synchronize()

    def _upload(self, box: Box, slot: _Slot) -> None:
        dims = self.work.batch_dims
        slot.uploaded.synchronize()  # the staging buffers are free again
        slot.chunk = []
        with _on(self.up):
            self.up[-1].wait_event(slot.computed)
            for operand, staged, buffer in zip(
                self.work.operands, slot.staged_inputs, slot.inputs, strict=True
            ):
                whole = operand[box.slices]
                source, item = arrays.distinct(whole, dims), Item.of(operand, dims)
                if staged is not None:
                    staged = item.view(staged, source.shape[:dims])
                    arrays.copy(staged, source)
                    source = staged
                assert isinstance(source, torch.Tensor)
                arrived = item.view(buffer, source.shape[:dims]).copy_(source, non_blocking=True)
                slot.chunk.append(arrived.expand(whole.shape))
            slot.uploaded.record(self.up[-1])

    def _compute(self, box: Box, slot: _Slot) -> None:
        self.computing.wait_event(slot.uploaded)
        results, failure = slot.held = self.work.run(slot.chunk, box)
        slot.computed.record(self.computing)
        with _on(self.down):
            self.down[-1].wait_event(slot.computed)
            for output, staged, result in zip(self.work.outputs, slot.staged_outputs, results, strict=True):
                place = output[box.slices]
                if staged is not None:
                    staged = Item.of(output, self.work.batch_dims).view(
                        staged, place.shape[: self.work.batch_dims]
                    )
                    slot.deliveries.append((place, staged))
                    place = staged
                assert isinstance(place, torch.Tensor)
                place.copy_(result, non_blocking=True)
            if failure is not None:
                slot.failure.copy_(failure, non_blocking=True)
            slot.downloaded.record(self.down[-1])

    def _retire(self, box: Box, slot: _Slot) -> Report:
        slot.downloaded.synchronize()
        slot.held = None
        while slot.deliveries:
            arrays.copy(*slot.deliveries.pop())
        return box.size, int(slot.failure)


@contextlib.contextmanager
def _on(streams: Iterable[torch.cuda.Stream]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(torch.cuda.stream(stream))
        yield
