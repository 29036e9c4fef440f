"""Batch norm over the batches of a process group. See docs/distributed.md."""
