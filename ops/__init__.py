"""Sorting, selection and batched linear algebra inside a memory budget."""
