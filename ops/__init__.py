"""Sorting, selection and batched linear algebra inside a memory budget.

The functions have torch's signatures and results, plus `budget=`: the bytes of temporaries that a call may
hold beyond its inputs and outputs.
"""

from .budget import BudgetError
from .linalg import cholesky, det, lu_factor, qr, slogdet, solve
from .quantiles import quantile
from .selection import kthvalue, median
from .sorting import argsort, sort, topk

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
