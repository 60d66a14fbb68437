"""Values that the other packages share. Standard library only."""
