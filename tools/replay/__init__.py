"""Runs recorded allocations through the real allocators, on simulated cards of any size."""

from .contenders import Contender, parse_contenders
from .program import Habit, Program, chosen_timeline
from .search import Outcome, compare, fork_server

__all__ = [
    "Contender",
    "Habit",
    "Outcome",
    "Program",
    "chosen_timeline",
    "compare",
    "fork_server",
    "parse_contenders",
]
