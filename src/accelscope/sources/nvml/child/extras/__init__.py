"""Readings that no metric of our own shows. Imported only when the orders name some."""
