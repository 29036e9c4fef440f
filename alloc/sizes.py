"""Byte counts as people type and read them."""

from __future__ import annotations

import numbers
import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])i?)?(?:b|bytes?)?", re.ASCII)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def parse_size(size: int | float | str, name: str = "size") -> int:
    """Return the bytes in `24GiB`, `24 gb`, `1.5G` or a plain count.

    Every unit is a power of 1024, as on a card's label: a "24 GB" card has 24 GiB.
    `name` is what an error calls the value.
    """
    amount: Fraction | None = None
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower().replace("_", "")):
            digits, exponent, unit = match.groups()
            amount = Fraction(digits + (exponent or "")) * 1024 ** " kmgt".index(unit or " ")
            if not unit and amount.denominator != 1:
                amount = None  # "1.5" has lost its unit
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= size < float("inf"):
        amount = None if 0 < size < 1 else Fraction(int(size))  # 0.9 was meant as a share
    if amount is None or amount >= 2**63:
        raise ValueError(
            f"{name}={size!r} is not a size. Give bytes from 0 to 2^63 - 1, "
            "or a number with a unit, such as '24GiB', '512 MB' or '1.5G'."
        )
    return int(amount)


def format_size(nbytes: float) -> str:
    """Return `nbytes` in the largest unit that keeps it at 1 or more, such as `1.50 GiB`."""
    power = min(max(int(abs(nbytes)).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.{2 if power else 0}f} {_UNITS[power]}"
