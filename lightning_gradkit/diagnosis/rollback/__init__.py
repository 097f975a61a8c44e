"""Noticing that a run has been damaged, and taking it back to a good snapshot."""
