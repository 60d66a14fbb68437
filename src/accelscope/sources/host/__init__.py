"""The host: kernel counters through psutil, and sensors straight from sysfs."""
