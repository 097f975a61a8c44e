"""Each rank's list of the collectives that it has issued, kept where a rank that fails can read it.

A *section* is the stretch between two agreements of all ranks. A healthy rank talks only to its own store.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group

from lightning_gradkit.distributed.collectives import Call, Collective
from lightning_gradkit.distributed.stores import RankStores

# Adding this to a rank's counter reads how far the rank got and stops it, in one atomic step.
STOP = 1 << 32


@dataclass
class Plan:
    """What one rank must do after a stop.

    Attributes:
        groups: The names of its process groups that any rank has used.
        pending: The collectives of its groups that some member may lack, in the order of the pass. Each is
            its index among that group's collectives, and what each member that has issued it passed.
        obstacle: Why the ranks can't be brought together, if they can't.
    """

    groups: list[str]
    pending: list[tuple[int, dict[int, Collective]]] = field(default_factory=list)
    obstacle: str = ""

    def as_text(self) -> str:
        return json.dumps([self.groups, self.pending, self.obstacle])

    @classmethod
    def from_text(cls, text: bytes) -> "Plan":
        groups, pending, obstacle = json.loads(text)
        pending = [(index, {int(r): Collective(*c) for r, c in issued.items()}) for index, issued in pending]
        return cls(groups, pending, obstacle)


def make_plans(journals: Sequence[Sequence[Collective]], groups: Sequence[Mapping[str, Sequence[int]]]) -> list[Plan]:
    """A plan for each rank, from each rank's journal and the global ranks of the groups that it has used."""
    plans = [Plan([]) for _ in journals]
    # Groups that have no rank in common may share a name.
    for name, members in sorted({(name, tuple(members)) for each in groups for name, members in each.items()}):
        for rank in members:
            plans[rank].groups.append(name)
    issued: dict[_Key, dict[int, Collective]] = defaultdict(dict)
    # A rank's last collective may have failed inside the backend, so that the rank still owes it.
    doubtful = set()
    positions: dict[_Key, int] = {}
    for rank, journal in enumerate(journals):
        counts: Counter[str] = Counter()
        own = {name: tuple(members) for name, members in groups[rank].items()}
        for position, collective in enumerate(journal):
            if not collective.can_be_stood_in_for:
                name = collective.operator.strip("_")
                return _obstructed(plans, f"rank {rank} had called `{name}`, which no rank can stand in for")
            key = _Key(collective.group, own[collective.group], counts[collective.group])
            counts[key.group] += 1
            issued[key][key.members.index(rank)] = collective
            positions.setdefault(key, position)
            if position == len(journal) - 1:
                doubtful.add(key)
    for key in sorted(issued, key=lambda key: (positions[key], key.number)):
        notes = list(issued[key].items())
        if len({collective.operator for _, collective in notes}) > 1:
            return _obstructed(plans, "the ranks had made different collective calls")
        if key in doubtful or len(notes) < len(key.members):
            # Only in an all-to-all does it matter what each single peer has passed.
            needed = dict(notes if notes[0][1].operator.startswith("alltoall") else notes[:1])
            for rank in key.members:
                plans[rank].pending.append((key.number, needed))
    return plans


class _Key(NamedTuple):
    group: str
    members: tuple[int, ...]
    number: int


def _obstructed(plans: Sequence[Plan], obstacle: str) -> list[Plan]:
    return [Plan(plan.groups, [], obstacle) for plan in plans]


class Journal:
    """This rank's journal, and the way to stop all ranks."""

    def __init__(self, rank: int, stores: RankStores) -> None:
        self._rank, self._stores = rank, stores
        self._section = 0
        self._length = 0
        self._written: list[Collective] = []
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._wanted: dict[str, dist.ProcessGroup] = {}
        stores.own.set("groups", "{}")

    def record(self, call: Call) -> Collective | None:
        """Enter a collective that is about to be issued. Returns None if it must not be, after a stop."""
        collective, position, store = call.describe(), self._length, self._stores.own
        if collective.group not in self._groups:
            self._groups[collective.group] = call.group
            store.set("groups", json.dumps({n: dist.get_process_group_ranks(g) for n, g in self._groups.items()}))
        # Most passes repeat the last one, whose entries are still in the store.
        if self._written[position : position + 1] != [collective]:
            store.set(f"entry/{position}", collective.as_text())
            self._written[position : position + 1] = [collective]
        self._length += 1
        return collective if store.add(self._key("count"), 1) < STOP else None

    @property
    def stopped(self) -> bool:
        return self._stores.own.add(self._key("count"), 0) >= STOP

    @property
    def cause(self) -> str | None:
        """What the rank that stopped this section said."""
        key = self._key("cause")
        return self._stores.own.get(key).decode() if self._stores.own.check([key]) else None

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """The process groups in which a peer may be waiting for this rank."""
        return [*self._groups.values(), *self._wanted.values()]

    def group(self, name: str) -> dist.ProcessGroup:
        return self._wanted[name]

    def stop_all(self, cause: str) -> None:
        """Stop every rank and leave a plan with each, unless another rank is already doing so."""
        name = str(self._rank)
        if self._stores.of(0).compare_set(self._key("leader"), "", name).decode() != name:
            return
        stores = [self._stores.of(rank) for rank in range(len(self._stores.addresses))]
        for store in stores:
            store.set(self._key("cause"), cause)
        lengths = [store.add(self._key("count"), STOP) - STOP for store in stores]
        journals, groups = [], []
        for store, length in zip(stores, lengths, strict=True):
            used, *entries = store.multi_get(["groups", *(f"entry/{position}" for position in range(length))])
            groups.append(json.loads(used))
            journals.append([Collective(*json.loads(entry)) for entry in entries])
        for store, plan in zip(stores, make_plans(journals, groups), strict=True):
            store.set(self._key("plan"), plan.as_text())

    def plan(self, timeout: timedelta) -> Plan:
        self._stores.own.wait([self._key("plan")], timeout)
        plan = Plan.from_text(self._stores.own.get(self._key("plan")))
        self._wanted = {name: _resolve_process_group(name) for name in plan.groups}  # type: ignore[arg-type]
        return plan

    def next_section(self, *, after_stop: bool) -> None:
        """Call this once all ranks have agreed, when none reads the last section any more."""
        for name in ("count", "plan", "leader", "cause") if after_stop else ("count",):
            self._stores.own.delete_key(self._key(name))
        self._section += 1
        self._length = 0

    def _key(self, name: str) -> str:
        return f"{name}/{self._section}"
