"""What the scheduler's half of the connector and the workers' halves tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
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

    def block_ids(self) -> set[int]:
        return {block for chunk in self.tables for table in chunk for block in table}


@dataclass
class Step(KVConnectorMetadata):
    loads: dict[str, Transfer] = field(default_factory=dict)
    saves: list[Transfer] = field(default_factory=list)
    reused_blocks: set[int] = field(default_factory=set)
    """Blocks that get new contents in this step, which no save may still be reading."""
