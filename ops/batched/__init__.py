"""Batched linear algebra in chunks, on one device or several."""
