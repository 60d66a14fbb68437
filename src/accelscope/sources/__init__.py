"""Where readings come from. Each source implements `base.Source`."""
