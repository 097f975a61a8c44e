"""The public callbacks. Each validates its arguments and adds one stage to the pipeline."""
