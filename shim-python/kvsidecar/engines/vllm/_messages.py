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
    """The part of the identity that only a worker knows."""

    layout: Value
    backends: list[str]


@dataclass
class Transfer:
    keys: list[bytes]
    tables: list[list[list[int]]]
    """For each chunk and each KV cache group, its block ids. -1 is a block that a load must leave alone."""
    parent: bytes | None = None
    receipt: int | None = None
    """Set if the scheduler wants to hear how a save ended."""

    def block_ids(self) -> set[int]:
        return {block for chunk in self.tables for table in chunk for block in table}


@dataclass
class Step(KVConnectorMetadata):
    awaited: set[str] = field(default_factory=set)
    """The requests that begin to wait for a load. One that has none in `loads` must hear that it failed."""
    loads: dict[str, Transfer] = field(default_factory=dict)
    saves: list[Transfer] = field(default_factory=list)
    reused_blocks: set[int] = field(default_factory=set)
    """Blocks that get new contents in this step, which no save may still be reading."""
    may_reuse_any_block: bool = False
    """Set if planning failed, so that `reused_blocks` may lack some."""
    is_idle: bool = False
    """No request is running, so a worker loses nothing by waiting for a load."""


@dataclass
class Receipts(KVConnectorWorkerMetadata):
    saved: list[tuple[int, int]]
    """A save's receipt, and how many of its leading chunks one rank has committed."""

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(self.saved + other.saved)
