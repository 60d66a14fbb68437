"""NVIDIA GPUs. `source` runs in the agent; `child` is the only code that touches the driver."""
