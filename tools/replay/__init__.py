"""Runs recorded allocations through the real allocators, on simulated cards of any size."""

from .contenders import Contender, parse_contenders
from .forks import Forks
from .program import Habit, Program
from .search import Outcome, compare

__all__ = ["Contender", "Forks", "Habit", "Outcome", "Program", "compare", "parse_contenders"]
