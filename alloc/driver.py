"""The CUDA driver, through cuda-python."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .errors import SetupError

NO_DRIVER = (
    "Install the NVIDIA driver and check that nvidia-smi works, or run without a GPU: "
    "binpool run --simulate h100 SCRIPT"
)


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise SetupError(f"binpool needs cuda-python ({error}). Run: pip install cuda-bindings") from error
    return driver


def version() -> int:
    """The driver's CUDA version, such as 13000. Does not initialise it."""
    bindings = _bindings()
    try:
        result, number = bindings.cuDriverGetVersion()
    except (OSError, RuntimeError) as error:
        raise SetupError(f"No CUDA driver was found (libcuda.so.1). {NO_DRIVER}") from error
    if result or not number:
        raise SetupError(f"The CUDA driver does not answer ({result.name}). {NO_DRIVER}")
    return int(number)


def entry_points(symbols: Iterable[tuple[str, int, bool]]) -> list[int]:
    """The address of each (name, CUDA version of its signature, required), or 0 for a missing optional one.

    The driver stays uninitialised: a script may still set CUDA_VISIBLE_DEVICES, or fork.
    """
    installed = version()
    addresses = []
    for name, wanted, required in symbols:
        address = 0
        if wanted <= installed:
            result, pointer, _ = _bindings().cuGetProcAddress(name.encode(), wanted, 0)
            address = 0 if result else int(pointer or 0)
        if required and not address:
            raise SetupError(
                f"The driver (CUDA {installed // 1000}.{installed % 1000 // 10}) lacks {name}. "
                "Update it to one for CUDA 12.0 or newer."
            )
        addresses.append(address)
    return addresses


def device_count() -> int:
    """Initialise the driver and count its devices."""
    version()
    (result,) = _bindings().cuInit(0)
    if result:
        raise SetupError(f"The CUDA driver cannot start ({result.name}). {NO_DRIVER}")
    return int(_bindings().cuDeviceGetCount()[1])


def device_name(index: int) -> str:
    bindings = _bindings()
    result, device = bindings.cuDeviceGet(index)
    if not result:
        result, name = bindings.cuDeviceGetName(256, device)
    return "unknown" if result else name.split(b"\0")[0].decode(errors="replace")
