"""A small binding of cuDNN's backend (graph) API. It knows nothing of layers or budgets."""

from .api import CudnnError, version
from .graphs import Graph
from .plans import Executable, Handle, Plan, current_handle, propose

__all__ = ["CudnnError", "Executable", "Graph", "Handle", "Plan", "current_handle", "propose", "version"]
