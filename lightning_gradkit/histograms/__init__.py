"""Counting values into buckets, and writing them to loggers."""
