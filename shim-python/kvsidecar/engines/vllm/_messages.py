"""What the scheduler's half of the connector and the workers' halves tell each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeAlias

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.conversion import Read
from kvsidecar.engines._layer.layouts import Kind
from kvsidecar.engines.vllm._model import Report
from kvsidecar.engines.vllm._nodes import Node
from kvsidecar.keys import Value

Tables: TypeAlias = list[list[int]]
"""For each KV cache group, some chunks' block ids, end to end. -1 is a block that a load leaves alone."""
Call: TypeAlias = Callable[[EngineClient, Node], Any]
"""Something to do with one node's sidecar. It can be pickled."""


@dataclass
class RankLayout:
    """What only a worker knows: a part of the identity, and what it can do."""

    layout: Value
    backends: list[str]
    replicas: list[int]
    """For each KV cache group, how many tensor-parallel ranks hold the same bytes."""
    can_copy: bool
    can_audit: bool
    sidecar: str
    kinds: tuple[Kind, ...] | str
    """Its chunks as another kind of engine would read them, or why none can."""


@dataclass
class Question:
    ranks: Sequence[int]
    call: Call


@dataclass
class Chunks:
    """What one get or put copies. A load or a save is a list of these."""

    keys: list[bytes]
    tables: Tables
    replicas: int
    """How many tensor-parallel ranks share a part. The first of them writes it."""
    parent: bytes | None = None
    anchors: list[bytes] | None = None
    optional: bool = False
    tenant: str | None = None

    def block_ids(self) -> list[int]:
        return list(chain(*self.tables))

    def has_gap(self) -> bool:
        return any(-1 in table for table in self.tables)

    def tables_of(self, chunk: int) -> Tables:
        sizes = [len(table) // len(self.keys) for table in self.tables]
        return [
            table[chunk * size : (chunk + 1) * size] for table, size in zip(self.tables, sizes, strict=True)
        ]


@dataclass
class Audit:
    """Blocks to compare with what one writer has stored."""

    chunks: list[Chunks]
    samples: list[tuple[Read, range]]
    """For a writer of another kind, each with the tokens to compare."""


@dataclass
class Step(KVConnectorMetadata):
    awaited: set[str] = field(default_factory=set)
    """The requests that begin to wait for a load. One that has none in `loads` must hear that it failed."""
    loads: dict[str, list[Chunks | Read]] = field(default_factory=dict)
    saves: dict[int, list[Chunks]] = field(default_factory=dict)
    """By their numbers."""
    audits: dict[int, Audit] = field(default_factory=dict)
    """They are numbered with the saves, and have receipts too."""
    questions: dict[int, Question] = field(default_factory=dict)
    nodes: Sequence[Node] = ()
    awaited_saves: int = 0
    """If not 0, receipts are due. No later step has a save whose number is below this."""
    has_prompts: bool = False
    """It computes some of a prompt, whose chunks another engine may be waiting for."""
    is_idle: bool = False
    """No request is running, so there is time to check the weights."""


@dataclass
class Receipts(KVConnectorWorkerMetadata):
    ended_below: dict[int, int]
    """For a rank, the number below which no save of it reads the engine's blocks any more."""
    saved: list[tuple[int, int | None]] = field(default_factory=list)
    """A save's number, and how many leading chunks of its chain one rank has committed, if it writes any."""
    audited: list[tuple[int, str | None]] = field(default_factory=list)
    """An audit's number and what differed, if anything, from each rank that had something to compare."""
    answers: list[tuple[int, int, Any]] = field(default_factory=list)
    """A question's number, a rank, and its answer."""
    reports: list[Report] = field(default_factory=list)

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(
            ended_below=self.ended_below | other.ended_below,
            saved=self.saved + other.saved,
            audited=self.audited + other.audited,
            answers=self.answers + other.answers,
            reports=self.reports + other.reports,
        )
