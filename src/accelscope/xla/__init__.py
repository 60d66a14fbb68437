"""XLA profiles: their readers, the roofline, and the watcher of a log folder."""
