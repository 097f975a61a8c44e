"""The only code that touches private parts of Lightning, DDP and GradScaler."""
