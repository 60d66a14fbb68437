"""What the agent costs its host. Run it with `python -m benchmarks.overhead`."""
