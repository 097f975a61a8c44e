"""The layout of a batch: counting, splitting and merging."""
