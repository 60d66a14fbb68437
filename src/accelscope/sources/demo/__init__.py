"""A simulated GPU host, for `--demo`. The simulated TPU host is in `sources.tpu.demo`."""
