"""The training step, free of any framework."""
