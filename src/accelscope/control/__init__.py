"""Pause and resume, over a Unix socket that only the agent's user and root can use."""
