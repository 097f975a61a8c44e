"""Keeping ranks in step."""
