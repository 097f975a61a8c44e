"""The pipeline that runs each micro-batch and each optimizer step."""
