"""The optimizer, the pure train step, the loop around it, and its plan."""
