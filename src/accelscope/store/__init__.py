"""The agent's state: the newest readings, and the counters and histograms that they add to."""
