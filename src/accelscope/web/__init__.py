"""The HTTP side: the listener, its limits, and the routes."""
