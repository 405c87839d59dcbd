"""What the scheduler's half of the connector and the workers' halves tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvsidecar.keys import Value


@dataclass
class RankLayout(KVConnectorHandshakeMetadata):
    """The part of the identity that only a worker knows, and whether its device's copies work."""

    layout: Value
    backends: list[str]
    can_copy: bool


@dataclass
class Chunks:
    """What one load or save copies."""

    keys: list[bytes]
    tables: list[list[list[int]]]
    """For each chunk and each KV cache group, its block ids. -1 is a block that a load must leave alone."""
    parent: bytes | None = None

    def block_ids(self) -> list[int]:
        return [block for chunk in self.tables for table in chunk for block in table]


@dataclass
class Step(KVConnectorMetadata):
    awaited: set[str] = field(default_factory=set)
    """The requests that begin to wait for a load. One that has none in `loads` must hear that it failed."""
    loads: dict[str, Chunks] = field(default_factory=dict)
    saves: dict[int, Chunks] = field(default_factory=dict)
    """By their numbers."""
    awaited_saves: int = 0
    """If not 0, receipts are due. No later step has a save whose number is below this."""
    is_idle: bool = False
    """No request is running, so a worker loses nothing by waiting for a load."""


@dataclass
class Receipts(KVConnectorWorkerMetadata):
    ended_below: dict[int, int]
    """For a part of the chunks, the number below which no save of it reads the engine's blocks any more."""
    saved: list[tuple[int, int]] = field(default_factory=list)
    """A save's number, and how many of its leading chunks one rank has committed."""

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(self.ended_below | other.ended_below, self.saved + other.saved)
