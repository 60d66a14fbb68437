"""The process that holds the NVIDIA driver, with a thread for each GPU."""
