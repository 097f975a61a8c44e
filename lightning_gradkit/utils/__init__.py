"""Validation, warnings, patches and serialization."""
