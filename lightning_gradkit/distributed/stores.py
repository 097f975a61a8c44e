"""A key-value store on each rank, which the other ranks can read while that rank is blocked.

A store is served by a C++ thread. A Python thread would stall when a rank blocks with the GIL held.
"""

import ipaddress
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT = timedelta(seconds=20)
# Before torch 2.7, only the server without libuv takes a socket that is already bound. torch 2.16 has removed it.
USE_LIBUV = torch.__version__ >= "2.16"


def job_store() -> Store:
    return dist.distributed_c10d._get_default_store()


def rendezvous_address(store: Store) -> str:
    """The address at which this rank reaches the job's store. A file counts as loopback."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, TCPStore):
        return LOOPBACK
    found = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def remote_address(addresses: Sequence[str]) -> str | None:
    """The first address that leaves a machine. The host's own name may stand for loopback on that host alone."""
    parsed = map(ipaddress.ip_address, addresses)
    return next((str(address) for address in parsed if not (address.is_loopback or address.is_unspecified)), None)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _interface_towards(address: str) -> str:
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This only looks the route up, and sends nothing.
        return str(probe.getsockname()[0])


class RankStores:
    """Each store listens on the one interface that leads to the job's rendezvous. Every rank must build this.

    Args:
        rank: This rank.
        exchange: Gives every rank's text to every rank.
    """

    def __init__(self, rank: int, exchange: Callable[[str], list[str]]) -> None:
        remote = remote_address(exchange(rendezvous_address(job_store())))
        host = _interface_towards(remote) if remote else LOOPBACK
        listener = socket.create_server((host, 0), family=_family(host))
        port = listener.getsockname()[1]
        self.own: Store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=USE_LIBUV
        )
        self._connected = {rank: self.own}
        self.addresses = [(name, int(number)) for name, number in map(str.split, exchange(f"{host} {port}"))]
        machines = exchange(socket.gethostname())
        if remote is None and len(set(machines)) > 1:
            raise ValueError(
                "Recovering from lack of memory needs the ranks to reach each other, but they are on several "
                "machines and meet through a file or on loopback. Set MASTER_ADDR to an address that all can reach."
            )
        if problem := "".join(exchange(self._problem_reaching((rank + 1) % len(machines)))):
            raise ValueError(
                f"Recovering from lack of memory needs the ranks to reach each other over TCP, but {problem[:300]} "
                "Open the ports between the job's machines."
            )

    def of(self, rank: int) -> Store:
        """Connects at the first use, so that a healthy job of many ranks holds few connections."""
        if rank not in self._connected:
            # A store's own client keeps trying a closed port until it times out.
            socket.create_connection(self.addresses[rank], CONNECT_TIMEOUT.total_seconds()).close()
            self._connected[rank] = TCPStore(*self.addresses[rank], timeout=CONNECT_TIMEOUT, use_libuv=USE_LIBUV)
        return self._connected[rank]

    def close(self) -> None:
        self._connected.clear()
        del self.own

    def _problem_reaching(self, rank: int) -> str:
        try:
            self.of(rank)
        except (OSError, dist.DistError) as error:
            return f"rank {rank} does not answer at {self.addresses[rank][0]} ({error}). "
        return ""
