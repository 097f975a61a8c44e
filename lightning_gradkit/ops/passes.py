"""Which kind of pass is running."""

import torch


def in_backward() -> bool:
    """torch has no public way to ask. Its own checkpointing asks this way."""
    return torch._C._current_graph_task_id() != -1
