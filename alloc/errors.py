"""The exceptions that binpool raises on its own account."""


class SetupError(RuntimeError):
    """binpool cannot start in this process or on this machine. The message says what to do."""


class OutOfMemoryError(MemoryError):
    """A `CachingAllocator` request does not fit. Inside torch, `torch.OutOfMemoryError` is raised."""


class DriverError(RuntimeError):
    """The CUDA driver refused a call for a reason other than memory."""
