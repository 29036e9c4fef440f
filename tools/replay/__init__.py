"""Runs recorded allocations through the real allocators, on simulated cards of any size."""

from .contenders import Contender, parse_contenders
from .program import Habit, Program
from .search import Outcome, compare, fork_server

__all__ = ["Contender", "Habit", "Outcome", "Program", "compare", "fork_server", "parse_contenders"]
