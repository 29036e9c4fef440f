"""Convolutions: the problems, their float64 reference, the autograd function and the modules."""
