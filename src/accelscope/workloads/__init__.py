"""Who holds each device, and their shares of its energy and time."""
