"""Sorting and selection inside a budget."""
