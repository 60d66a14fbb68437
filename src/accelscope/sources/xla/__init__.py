"""The watcher of a profiler's log folder. `accelscope.xla` reads the captures, in a child."""
