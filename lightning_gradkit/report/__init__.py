"""The history of a run, its findings and its page."""
