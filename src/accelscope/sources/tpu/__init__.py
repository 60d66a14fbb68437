"""Cloud TPUs: chips from sysfs, the slice from what the user gives, and readings from libtpu."""
