"""Replay of a bad step, incident files and gradient probes."""
