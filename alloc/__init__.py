"""The caching allocator. Importing it loads neither torch nor CUDA."""

from .adapter import install, installed
from .budget import available, cap, measure
from .errors import DriverError, OutOfMemoryError, SetupError
from .files import cache_dir, write_atomically
from .recording import record
from .sizes import format_size, parse_size
from .standalone import CachingAllocator
from .statistics import Stats, add_section, dump, stats, summary

__all__ = [
    "CachingAllocator",
    "DriverError",
    "OutOfMemoryError",
    "SetupError",
    "Stats",
    "add_section",
    "available",
    "cache_dir",
    "cap",
    "dump",
    "format_size",
    "install",
    "installed",
    "measure",
    "parse_size",
    "record",
    "stats",
    "summary",
    "write_atomically",
]
