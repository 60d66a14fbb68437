"""Binning: the kernel, its back ends, and the accumulators that the agent builds on it."""
