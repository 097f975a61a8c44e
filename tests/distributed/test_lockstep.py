"""The protocol on its own, with plain torch."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from lightning_gradkit.distributed.control import ControlGroup
from lightning_gradkit.distributed.lockstep import Abandoned, Lockstep, Outcome, WithdrawalError
from lightning_gradkit.distributed.stores import USE_LIBUV, remote_address, rendezvous_address
from lightning_gradkit.utils.patches import Patches
from tests.helpers import out_of_memory
from tests.ranks import TIMEOUT, on_ranks

# The tests call collectives by the names that torch 2.6 has too.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")


def all_ranks():
    return ControlGroup(dist.get_world_size(), dist.get_rank()).on_cpu(TIMEOUT, "the test")


@contextmanager
def in_lockstep(**options):
    with Patches() as patches:
        yield Lockstep(all_ranks(), torch.device("cpu"), patches, **options)


def summed(value):
    tensor = torch.tensor([float(value)])
    dist.all_reduce(tensor)
    return tensor.item()


def many_kinds(rank, pair):
    """Each collective of three ranks, as a function."""

    def ones(*shape):
        return torch.ones(*shape)

    def parts():
        return [ones(2) for _ in range(3)]

    sent, received = [(rank + 2 * r) % 4 for r in range(3)], [(r + 2 * rank) % 4 for r in range(3)]
    return [
        lambda: dist.all_reduce(ones(3), dist.ReduceOp.MAX),
        lambda: dist.all_reduce(torch.eye(3).to_sparse()),
        lambda: dist.all_reduce(ones(5), async_op=True),
        lambda: dist.all_gather(parts(), ones(2)),
        lambda: dist.all_gather_into_tensor(ones(6).long(), ones(2).long()),
        lambda: dist.all_gather_object([None] * 3, "x" * rank),
        lambda: dist.reduce_scatter_tensor(ones(2), ones(6)),
        lambda: dist.broadcast(ones(4).bfloat16(), 1),
        lambda: dist.reduce(ones(4), 2),
        lambda: dist.gather(ones(2), parts() if rank == 1 else None, 1),
        lambda: dist.scatter(ones(2), parts() if rank == 0 else None, 0),
        lambda: dist.all_to_all_single(ones(6), ones(6)),
        lambda: dist.all_to_all_single(ones(sum(received), 2), ones(sum(sent), 2), received, sent),
        dist.barrier,
        lambda: rank and dist.all_reduce(ones(7), group=pair),
        lambda: functional.all_reduce(ones(2), "sum", dist.group.WORLD) + 1,
        lambda: [t + 1 for t in functional.all_reduce_coalesced([ones(2), ones(3)], "sum", dist.group.WORLD)],
        lambda: [t + 1 for t in functional.all_gather_into_tensor_coalesced([ones(2), ones(3)], dist.group.WORLD)],
    ]


@pytest.mark.parametrize("failing", [[0], [1], [2], [0, 1]], ids=str)
def test_a_rank_stands_in_for_every_kind_of_collective(failing):
    def run(rank):
        calls = many_kinds(rank, dist.new_group([1, 2]))

        def work(fails_at):
            for index, call in enumerate(calls):
                if index == fails_at and rank in failing:
                    time.sleep(0.02)  # so that the others are waiting in this very collective
                    raise out_of_memory()
                call()
            return summed(rank)

        with in_lockstep() as lockstep:
            for index in range(len(calls)):
                abandoned = lockstep.run(lambda index=index: work(index))
                assert abandoned.ranks(Outcome.OUT_OF_MEMORY) in (failing, failing[:1], failing[1:])
                assert abandoned.own is abandoned.outcomes[rank]
                assert summed(rank + 1) == 6
            return lockstep.run(lambda: work(None))

    assert on_ranks(3, run) == [3, 3, 3]


def test_a_rank_that_had_finished_abandons_the_pass_too():
    def run(rank):
        def work():
            summed(1)
            if rank:
                time.sleep(0.1)
                raise WithdrawalError

        with in_lockstep() as lockstep:
            return lockstep.run(work).outcomes

    assert on_ranks(2, run) == [[Outcome.FINISHED, Outcome.WITHDREW]] * 2


def test_a_block_between_sections_runs_on_all_ranks_or_on_none():
    def run(rank):
        done = []

        def work():
            for block in range(3):
                if rank and block == 2:
                    raise out_of_memory()
                with lockstep.between_sections():
                    done.append(summed(block))

        with in_lockstep() as lockstep:
            assert isinstance(lockstep.run(work), Abandoned)
        return done

    assert on_ranks(2, run) == [[0, 2]] * 2


def ending(work, size=3, **options):
    """Each rank's error and how long it took. The ranks stay alive, so that no exit is what frees a peer."""

    def run(rank):
        spare = dist.new_group(backend="gloo")
        with in_lockstep(**options) as lockstep:
            start = time.monotonic()
            with pytest.raises(Exception) as raised:  # noqa: PT011
                lockstep.run(lambda: work(rank)).raise_fault()
            seconds = time.monotonic() - start
            dist.barrier(spare)
        return f"{raised.type.__name__}: {raised.value}", seconds

    return zip(*on_ranks(size, run), strict=True)


def test_another_error_on_one_rank_ends_all_with_its_text():
    messages, _ = ending(lambda rank: {}["width"] if rank == 1 else summed(1))
    assert messages[1] == "KeyError: 'width'"
    assert messages[0] == messages[2] == "RuntimeError: The run ends because rank 1 raised KeyError: 'width'."


def test_a_pending_receive_ends_all_ranks_at_once_with_the_cause():
    def work(rank):
        if rank == 0:
            time.sleep(0.2)
            raise out_of_memory()
        if rank == 1:
            dist.recv(torch.ones(1), 0)

    messages, seconds = ending(work)
    assert all("Rank 0 raised OutOfMemoryError" in m and "rank 1 had called `recv`" in m for m in messages), messages
    assert max(seconds) < 20


def test_ranks_that_do_not_come_together_end_within_the_patience():
    def work(rank):
        if rank == 0:
            raise out_of_memory()
        if rank == 1:
            time.sleep(3)
        summed(1)

    messages, seconds = ending(work, patience=timedelta(seconds=1))
    assert all("Rank 0 raised OutOfMemoryError" in m and "within 1 seconds" in m for m in messages), messages
    assert max(seconds) < 20


def test_other_threads_and_signal_handlers_are_left_alone():
    def run(rank):
        side, found = dist.new_group(backend="gloo"), []

        def on_the_side(*_):
            tensor = torch.ones(1)
            dist.all_reduce(tensor, group=side)
            found.append(tensor.item())

        def use_both():
            thread = threading.Thread(target=on_the_side)
            thread.start()
            thread.join()
            signal.raise_signal(signal.SIGUSR2)

        def work():
            use_both()
            if rank == 0:
                raise out_of_memory()
            time.sleep(0.2)
            found.append("stopped" if lockstep.stopped else "running")
            signal.raise_signal(signal.SIGURG)

        signal.signal(signal.SIGUSR2, on_the_side)
        signal.signal(signal.SIGURG, lambda *_: found.append(dist.all_reduce(torch.ones(1), group=alone)))
        alone = [dist.new_group([each]) for each in range(2)][rank]
        with in_lockstep() as lockstep:
            assert isinstance(lockstep.run(work), Abandoned)
        return found

    assert on_ranks(2, run) == [[2, 2], [2, 2, "stopped", None]]


def listening_ports():
    """The address and port of each TCP socket that this process listens on."""
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        if entry.exists() and entry.is_socket():
            with socket.socket(fileno=os.dup(int(entry.name))) as copy:
                if copy.family != socket.AF_UNIX and copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.add(copy.getsockname()[:2])
    return found


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads the process's open files from /proc")
def test_a_rank_listens_on_loopback_and_leaves_nothing_behind():
    def run(rank):
        all_ranks()
        before, table = listening_ports(), torch._C._dispatch_dump("c10d::allreduce_")
        with in_lockstep() as lockstep:
            opened = listening_ports() - before
            lockstep.run(lambda: summed(1))
            keys = lockstep._stores.own.num_keys()
            for _ in range(5):
                lockstep.run(lambda: summed(1))
            assert lockstep._stores.own.num_keys() == keys
        assert listening_ports() == before
        assert torch._C._dispatch_dump("c10d::allreduce_") == table
        return [host for host, _ in opened]

    assert on_ranks(2, run) == [["127.0.0.1"]] * 2


def test_the_stores_follow_the_rendezvous():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("localhost", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=USE_LIBUV)
    assert rendezvous_address(dist.PrefixStore("job", store)) == rendezvous_address(dist.HashStore()) == "127.0.0.1"
    assert remote_address(["127.0.0.1", "::1", "0.0.0.0"]) is None
    assert remote_address(["127.0.1.1", "192.0.2.7"]) == "192.0.2.7"
