"""The status page. Nothing here is imported until someone opens it."""
