"""What a run's curves say about its health. Each function yields findings, and none for a healthy run."""
