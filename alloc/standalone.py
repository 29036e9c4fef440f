"""The allocator without torch, for programs written against cuda-python."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, SupportsInt

from . import core, driver, statistics
from .errors import OutOfMemoryError
from .options import resolve
from .sizes import parse_size
from .tables import render


class CachingAllocator:
    """A caching allocator for one device's primary context, with the options of `install`.

    A stream is a `CUstream`, a `cudaStream_t`, an object with `__cuda_stream__`, or a plain handle; 0 is the
    default stream. Pointers are integers, which cuda-python accepts wherever it wants a `CUdeviceptr`.
    Methods may be called from any thread. Closing the allocator, or dropping it, frees all of its memory.
    """

    def __init__(self, device: int = 0, **options: Any) -> None:
        self._options = resolve(options)
        self._device = operator.index(device)
        if not 0 <= self._device < (count := driver.device_count()):
            raise ValueError(f"There is no CUDA device {device}: this process sees {count}.")
        self._library = core.library()
        self._pointer = self._library.binpool_create(self._device, core.NativeOptions.of(self._options))
        self._idle = threading.Condition()
        self._calls = 0
        self._finalizer = weakref.finalize(self, self._library.binpool_destroy, self._pointer, core.Status())
        self._finalizer.atexit = False  # the driver takes everything back at exit

    def allocate(self, nbytes: int | str, stream: Any = 0) -> int:
        """Return memory that `stream` may use at once; 0 for no bytes. Raises `OutOfMemoryError`."""
        size, where, status = parse_size(nbytes, "nbytes"), self._stream(stream), core.Status()
        with self._open() as pointer:
            address = self._library.binpool_allocate(pointer, size, where, status)
            if status.code == status.OUT_OF_MEMORY:
                raise OutOfMemoryError(self._library.binpool_give_up(pointer, size, where).decode())
        status.check()
        return address

    def free(self, address: SupportsInt) -> None:
        """Give a block back. Work already queued on its stream may still use it."""
        with self._open() as pointer:
            if int(address) and not self._library.binpool_free(pointer, int(address)):
                raise _not_ours(address)

    def record_stream(self, address: SupportsInt, stream: Any) -> None:
        """Say that `stream` uses the block too, so that after `free` it waits for that stream's work."""
        where = self._stream(stream)
        with self._open() as pointer:
            if int(address) and not self._library.binpool_record_stream(pointer, int(address), where):
                raise _not_ours(address)

    def trim(self) -> None:
        """Wait for the device, and return idle memory to the driver."""
        status = core.Status()
        with self._open() as pointer:
            self._library.binpool_trim(pointer, status)
        status.check()

    def stats(self) -> statistics.Stats:
        with self._open() as pointer:
            return statistics.Stats(core.describe(pointer))

    def summary(self) -> str:
        return render(self._document())

    def dump(self, path: str | os.PathLike[str]) -> None:
        statistics.write_document(path, self._document())

    def close(self) -> None:
        """Free every block, live or not. Closing twice does nothing."""
        with self._idle:
            self._idle.wait_for(lambda: not self._calls)
            if self._finalizer.alive:
                status = core.Status()
                self._library.binpool_destroy(self._pointer, status)
                status.check()
                self._finalizer.detach()

    def __enter__(self) -> CachingAllocator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _open(self) -> Iterator[int]:
        """The native allocator, which `close` leaves alone meanwhile."""
        with self._idle:
            if not self._finalizer.alive:
                raise ValueError("This CachingAllocator is closed.")
            self._calls += 1
        try:
            yield self._pointer
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def _document(self) -> dict[str, Any]:
        with self._open() as pointer:
            return statistics.document(self._options, {self._device: pointer})

    def _stream(self, stream: Any) -> core.Stream:
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream or 0
        if isinstance(handle, str | bytes | float) or not hasattr(handle, "__int__"):
            raise TypeError(f"{stream!r} is not a CUDA stream. Give a CUstream or its handle.")
        return core.Stream(int(handle), self._device, False)


def _not_ours(address: SupportsInt) -> ValueError:
    return ValueError(
        f"{int(address):#x} is not a live block of this allocator: it was freed already, "
        "lies inside a block, or came from elsewhere."
    )
