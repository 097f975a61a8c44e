"""Ranks for tests on an accelerator. A process that has used one can't fork, so they come from a fork server."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=90)


def on_fresh_ranks(backend, size, function, *arguments):
    """Each rank's result of `function(rank, *arguments)`, which must be importable. A hang or an error fails."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__, "torch._dynamo"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        work = backend, size, folder, function, arguments
        ranks = [context.Process(target=_rank, args=(rank, *work)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        for rank in ranks:
            rank.join(max(deadline - time.monotonic(), 0))
        for rank in ranks:
            rank.kill()
        errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
        assert not errors, errors
        results = [folder / f"{rank}.result" for rank in range(size)]
        assert all(map(Path.exists, results)), "a rank hangs or has died"
        return [torch.load(path, weights_only=False) for path in results]


def _rank(rank, backend, size, folder, function, arguments):
    try:
        torch.set_num_threads(1)
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        dist.init_process_group(backend, f"file://{folder}/store", TIMEOUT, world_size=size, rank=rank)
        torch.save(function(rank, *arguments), folder / f"{rank}.result")
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc(-8)}")
    finally:
        os._exit(0)
