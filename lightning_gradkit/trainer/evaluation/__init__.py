"""Surviving a lack of memory in validation, test and predict."""
