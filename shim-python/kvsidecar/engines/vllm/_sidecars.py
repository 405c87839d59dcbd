"""The sidecars of all an engine's nodes, as one. The scheduler asks its own, and ranks ask the others."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvsidecar import Match, _core
from kvsidecar.client import Asked
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.vllm._messages import Call, Question
from kvsidecar.engines.vllm._nodes import Node
from kvsidecar.engines.vllm._relay import Relay

NO_MATCH = Match(0, 0, [])


@dataclass
class Find:
    chains: Sequence[Asked]
    pin: str | None
    """Without one it is only a peek."""
    recompute_seconds: float | None = None
    tenant: str | None = None

    def __call__(self, client: EngineClient, node: Node) -> list[Match]:
        chains = [
            Asked(node.keys(chain), [group._replace(keys=node.keys(group.keys)) for group in groups], held)
            for chain, groups, held in self.chains
        ]
        return client.find(chains, self.pin, self.recompute_seconds, self.tenant, peek=self.pin is None)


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
    def __init__(self, client: EngineClient, relay: Relay, nodes: dict[str, Node], own_sidecar: str) -> None:
        self._client = client
        self._relay = relay
        self._lane = client.lane("sidecar")
        self.nodes = list(nodes.values())
        self.own = nodes.get(own_sidecar)
        self._others = [node for node in nodes.values() if node != self.own]

    def find(self, find: Find) -> list[Match]:
        """What every node has. It waits for steps of the engine, so never call it on the engine's thread."""
        nothing = [NO_MATCH] * len(find.chains)
        if not any(chain.keys for chain in find.chains):
            return nothing
        asked = self._ask_others(find, find.recompute_seconds or 0.0)
        nodes = [find(self._client, self.own)] if self.own else []
        if asked is None:
            return nodes[0]
        nodes += [matches or nothing for matches in asked.result() or [None]]
        common = [
            _common([node[index] for node in nodes], bool(chain.groups))
            for index, chain in enumerate(find.chains)
        ]
        if find.pin and not any(match.chunks for match in common):
            self.unpin(find.pin)
        return common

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


def _common(matches: list[Match], has_groups: bool) -> Match:
    chunks = min(match.chunks for match in matches)
    shorter = list(range(1, chunks))
    if has_groups:
        # A state or a window serves only a prefix at which every node has one.
        lengths = set.intersection(*({*match.shorter, match.chunks} for match in matches))
        *shorter, chunks = sorted(lengths) or [0]
    return Match(chunks, min(match.leading for match in matches), shorter)
