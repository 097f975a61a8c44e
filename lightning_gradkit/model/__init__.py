"""Parameter names and groups, and snapshots of a model."""
