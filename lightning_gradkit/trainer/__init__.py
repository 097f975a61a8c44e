"""The adapter to Lightning's Trainer, and the only code that touches its private API."""
