"""The sidecars of all an engine's nodes, as one. The scheduler asks its own, and ranks ask the others."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvsidecar import Match, _core
from kvsidecar.client import Asked, Fetched
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.keeping import Keeping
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

    def __call__(self, client: EngineClient, node: Node) -> tuple[list[Match], list[Fetched]]:
        chains = [_on_node(chain, node) for chain in self.chains]
        return client.trace(chains, self.pin, self.recompute_seconds, self.tenant)


@dataclass
class Keep:
    keeping: Keeping
    chain: Asked
    tenant: str | None

    def __call__(self, client: EngineClient, node: Node) -> int:
        for name, erase in self.keeping.ended.items():
            client.release(name, erase=erase, tenant=self.tenant)
        keys, groups, _ = _on_node(self.chain, node)
        held = [
            client.keep(keys, name, seconds, groups=groups, tenant=self.tenant)
            for name, seconds in self.keeping.kept.items()
        ]
        return min(held, default=0)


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

    def find(self, find: Find) -> tuple[list[Match], list[Fetched]]:
        """What every node has, and what the first one's tiers have supplied.

        It waits for steps of the engine, so never call it on the engine's thread.
        """
        nothing: tuple[list[Match], list[Fetched]] = [NO_MATCH] * len(find.chains), []
        if not any(chain.keys for chain in find.chains):
            return nothing
        nodes = [answer or nothing for answer in self._ask_all(find, find.recompute_seconds or 0.0)]
        if not self._others:
            return nodes[0]
        common = [
            _common([matches[index] for matches, _ in nodes], bool(chain.groups))
            for index, chain in enumerate(find.chains)
        ]
        if find.pin and not any(match.chunks for match in common):
            self.unpin(find.pin)
        return common, nodes[0][1]

    def keep(self, keep: Keep) -> int:
        """How many leading chunks every node holds now. It waits as `find` does."""
        return min(held or 0 for held in self._ask_all(keep, 0.0))

    def unpin(self, pin: str) -> None:
        self._tell(_Unpin(pin))

    def remove(self, keys: Sequence[bytes]) -> None:
        self._tell(_Remove(keys))

    def _tell(self, call: Call) -> None:
        """It never waits."""
        self._ask_others(call, 0.0)
        if self.own:
            self._lane.submit(partial(call, self._client, self.own), failed=None)

    def _ask_all(self, call: Call, seconds: float) -> list[Any]:
        """None stands for an answer that has not come."""
        asked = self._ask_others(call, seconds)
        own = [call(self._client, self.own)] if self.own else []
        return own if asked is None else own + (asked.result() or [None])

    def _ask_others(self, call: Call, seconds: float) -> Future[list[Any] | None] | None:
        if not self._others:
            return None
        question = Question([node.ranks[0] for node in self._others], call)
        return self._relay.ask(question, self._client.timeout + seconds)


def _on_node(chain: Asked, node: Node) -> Asked:
    keys, groups, held = chain
    return Asked(node.keys(keys), [group._replace(keys=node.keys(group.keys)) for group in groups], held)


def _common(matches: list[Match], has_groups: bool) -> Match:
    chunks = min(match.chunks for match in matches)
    shorter = list(range(1, chunks))
    if has_groups:
        # A state or a window serves only a prefix at which every node has one.
        lengths = set.intersection(*({*match.shorter, match.chunks} for match in matches))
        *shorter, chunks = sorted(lengths) or [0]
    return Match(chunks, min(match.leading for match in matches), shorter)
