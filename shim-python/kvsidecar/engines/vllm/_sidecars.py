"""The sidecars of all an engine's nodes, as one. The scheduler asks its own, and ranks ask the others."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvsidecar import Group, Match, _core
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.vllm._messages import Call, Question
from kvsidecar.engines.vllm._nodes import Node
from kvsidecar.engines.vllm._relay import Relay

NO_MATCH = Match(0, 0, [])


@dataclass
class Find:
    chain: Sequence[bytes]
    groups: Sequence[Group]
    pin: str | None
    """Without one it is only a peek."""
    recompute_seconds: float | None = None
    tenant: str | None = None

    def __call__(self, client: EngineClient, node: Node) -> Match:
        chain = node.keys(self.chain)
        groups = [group._replace(keys=node.keys(group.keys)) for group in self.groups]
        if self.pin is None:
            return client.peek(chain, groups, self.recompute_seconds, self.tenant)
        return client.find(chain, groups, self.pin, self.recompute_seconds, self.tenant)


@dataclass
class _Unpin:
    pin: str

    def __call__(self, client: EngineClient, node: Node) -> None:
        client.unpin(self.pin)


@dataclass
class _Remove:
    keys: Sequence[bytes]

    def __call__(self, client: EngineClient, node: Node) -> None:
        for start in range(0, len(self.keys), _core.BATCH):
            client.remove(node.keys(self.keys[start : start + _core.BATCH]))


class Sidecars:
    def __init__(self, client: EngineClient, relay: Relay) -> None:
        self._client = client
        self._relay = relay
        self._lane = client.lane("sidecar")
        self.own: Node | None = None
        self._others: list[Node] = []

    def learn(self, nodes: dict[str, Node], own_sidecar: str) -> None:
        self.own = nodes.get(own_sidecar)
        self._others = [node for node in nodes.values() if node != self.own]

    def find(self, find: Find) -> Match:
        """What every node has. It waits for steps of the engine, so never call it on the engine's thread."""
        if not find.chain:
            return NO_MATCH
        asked = self._ask_others(find, find.recompute_seconds or 0.0)
        matches = [find(self._client, self.own)] if self.own else []
        if asked is None:
            return matches[0]
        matches += [match or NO_MATCH for match in asked.result() or [None]]
        chunks = min(match.chunks for match in matches)
        shorter = list(range(1, chunks))
        if find.groups:
            # A state or a window serves only a prefix at which every node has one.
            lengths = set.intersection(*({*match.shorter, match.chunks} for match in matches))
            *shorter, chunks = sorted(lengths) or [0]
        if find.pin and not chunks:
            self.unpin(find.pin)
        return Match(chunks, min(match.leading for match in matches), shorter)

    def unpin(self, pin: str) -> None:
        self._tell(_Unpin(pin))

    def remove(self, keys: Sequence[bytes]) -> None:
        self._tell(_Remove(keys))

    def _tell(self, call: Call) -> None:
        """It never waits."""
        self._ask_others(call, 0.0)
        if self.own:
            self._lane.submit(partial(call, self._client, self.own), failed=None)

    def _ask_others(self, call: Call, seconds: float) -> Future[list[Any] | None] | None:
        if not self._others:
            return None
        question = Question([node.ranks[0] for node in self._others], call)
        return self._relay.ask(question, self._client.timeout + seconds)
