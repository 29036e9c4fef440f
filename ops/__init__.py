"""Sorting, selection and batched linear algebra inside a memory budget.

The functions have torch's signatures and results, plus `budget=`: the bytes of temporaries that a call may
hold beyond its inputs and outputs.
"""

import sys

from .batched import linalg
from .batched.linalg import cholesky, det, lu_factor, qr, slogdet, solve
from .budget import BudgetError
from .ordering import quantiles, selection, sorting
from .ordering.quantiles import quantile
from .ordering.selection import kthvalue, median
from .ordering.sorting import argsort, sort, topk

# A saved model that holds one of these functions may name its module as it was in an earlier release.
for _module in (linalg, quantiles, selection, sorting):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module

__all__ = [
    "BudgetError",
    "argsort",
    "cholesky",
    "det",
    "kthvalue",
    "lu_factor",
    "median",
    "qr",
    "quantile",
    "slogdet",
    "solve",
    "sort",
    "topk",
]
