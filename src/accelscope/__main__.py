"""`python -m accelscope`."""

from accelscope.cli import main

main()
