"""gpusluice beside its peers and the machine's ceilings. Run it as `python -m benchmarks`."""
