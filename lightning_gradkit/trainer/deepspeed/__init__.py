"""The adapter for `DeepSpeedStrategy`. It works on the objects that the strategy builds, and imports no DeepSpeed."""
