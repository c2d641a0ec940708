"""The root's side: takes each node's deliveries in order, and says which it no longer needs."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from trainvitals.protocol.frames import MAX_RANKS, FrameError
from trainvitals_daemon.fanin.messages import Beat, Delivery, Guidance, Parcel, Receipt, Roll, decode_cargo
from trainvitals_daemon.ingest.attempt import Attempt
from trainvitals_daemon.ingest.attempts import Attempts

MAX_NODES = MAX_RANKS // 8
_CONNECTED_SECONDS = 10.0
_FORGOTTEN_SECONDS = 7200.0
# Less may be only the time on the way.
_SKEW_SECONDS = 1.0


@dataclass(eq=False)
class _Node:
    route: bytes
    heard_at: float
    received: int = 0
    # By number: the attempt, and the step or, for a closing roll, None.
    pending: dict[int, tuple[Attempt, int | None]] = field(default_factory=dict)
    # This clock less the node's, at its latest messages.
    lags: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    # One of its processes for each attempt.
    attempts: dict[Attempt, str] = field(default_factory=dict)

    def skew(self) -> float:
        return skew if abs(skew := min(self.lags)) > _SKEW_SECONDS else 0.0


class Downlink:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._nodes: dict[str, _Node] = {}
        self._owed: set[_Node] = set()

    def connected(self, now: float) -> int:
        return sum(now - node.heard_at < _CONNECTED_SECONDS for node in self._nodes.values())

    def receive(self, route: bytes, message: Delivery | Beat, now: float) -> None:
        if message.node not in self._nodes and len(self._nodes) >= MAX_NODES:
            raise FrameError("over_limit", f"a daemon takes at most {MAX_NODES} nodes")
        node = self._nodes.setdefault(message.node, _Node(route, now))
        node.route, node.heard_at = route, now
        node.lags.append(time.time() - message.sent_at)
        self._owed.add(node)
        if isinstance(message, Beat):
            for roll in message.rolls:
                self._take_roll(message.node, roll, message.sent_at, now)
        elif message.previous <= node.received < message.number:
            # Even one that cannot be read counts as received, or it would block all the rest.
            node.received = message.number
            cargo = decode_cargo(message.cargo)
            if isinstance(cargo, Parcel):
                node.pending[message.number] = self._take_parcel(node, cargo, now), cargo.step
            elif attempt := self._take_roll(message.node, cargo, message.sent_at, now):
                node.pending[message.number] = attempt, None

    def tell_of(self, attempt: Attempt) -> None:
        self._owed.update(node for node in self._nodes.values() if attempt in node.attempts)

    def receipts(self) -> Iterator[tuple[bytes, Receipt]]:
        while self._owed:
            node = self._owed.pop()
            self._prune(node)
            guidance = [Guidance(process, *it.steering.news()) for it, process in node.attempts.items()]
            yield node.route, Receipt(node.received, list(node.pending), guidance)

    def sweep(self, now: float) -> None:
        for name, node in list(self._nodes.items()):
            self._prune(node)
            if not node.attempts and now - node.heard_at > _FORGOTTEN_SECONDS:
                del self._nodes[name]

    def _prune(self, node: _Node) -> None:
        node.pending = {number: (it, step) for number, (it, step) in node.pending.items() if it.holds(step)}
        node.attempts = {
            attempt: process for attempt, process in node.attempts.items() if attempt.holds(None)
        }

    def _take_parcel(self, node: _Node, parcel: Parcel, now: float) -> Attempt:
        # Steps are matched by number. Clocks only tell a relaunch from the launch before it.
        if skew := node.skew():
            _shift(parcel, skew)
        first, process = parcel.members[0], parcel.members[0].frames[0].frame.process
        attempt = self._attempts.of_process(process) or self._attempts.join(
            first.identity, parcel.selections[0], process, now
        )
        node.attempts.setdefault(attempt, process)
        attempt.take_parcel(parcel, now)
        return attempt

    def _take_roll(self, name: str, roll: Roll, sent_at: float, now: float) -> Attempt | None:
        attempt = next(filter(None, (self._attempts.of_process(it.process) for it in roll.sightings)), None)
        if attempt is not None:
            attempt.take_roll(name, roll, max(sent_at - roll.made_at, 0), now)
        return attempt


def _shift(parcel: Parcel, seconds: float) -> None:
    for member in parcel.members:
        started, joined = (max(it + seconds, 0) for it in (member.identity.started, member.identity.joined))
        member.identity = msgspec.structs.replace(member.identity, started=started, joined=joined)
        for carried in member.frames:
            carried.frame.time = max(carried.frame.time + seconds, 0)
