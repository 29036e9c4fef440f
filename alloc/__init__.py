"""The caching allocator."""

from .errors import DriverError, OutOfMemoryError, SetupError
from .files import cache_dir, write_atomically
from .sizes import format_size, parse_size

__all__ = [
    "DriverError",
    "OutOfMemoryError",
    "SetupError",
    "cache_dir",
    "format_size",
    "parse_size",
    "write_atomically",
]
