"""Batch norm: the problems, the autograd function, the modules and their checkpoints."""
