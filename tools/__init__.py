"""The command line, the simulated device, reports and benchmarks. Not a public Python interface."""
