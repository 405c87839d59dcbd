"""Which ranks share a sidecar. Each sidecar holds whole chunks, made of its own ranks' parts alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvsidecar import keys
from kvsidecar.client import socket_path
from kvsidecar.engines._layer.settings import Settings


@dataclass(frozen=True)
class Node:
    """`replicas` is always how many ranks in a row hold the same bytes."""

    number: int
    ranks: tuple[int, ...]

    def keys(self, chain: Sequence[bytes]) -> list[bytes]:
        """Nodes share tiers, so each but the first has keys of its own."""
        return keys.derive_each(chain, "node", self.number) if self.number else list(chain)

    def part(self, rank: int, replicas: int) -> int:
        return self._shards(replicas).index(rank // replicas)

    def parts(self, replicas: int) -> int:
        return len(self._shards(replicas))

    def writes(self, rank: int, replicas: int) -> bool:
        """Of the node's ranks with the same bytes, the first stores them."""
        return not any(other < rank and other // replicas == rank // replicas for other in self.ranks)

    def _shards(self, replicas: int) -> list[int]:
        return sorted({rank // replicas for rank in self.ranks})


def sidecar_of(settings: Settings) -> str:
    """Equal in the processes that reach the same sidecar, whether or not it is running.

    vLLM's own count of nodes will not do, since Ray places ranks without it.
    """
    socket = Path(socket_path(settings.socket))
    folder = next(folder for folder in socket.parents if os.path.exists(folder))
    status = folder.stat()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{status.st_dev}/{status.st_ino}/{socket.relative_to(folder)}"


def by_sidecar(sidecars: Sequence[str]) -> dict[str, Node]:
    """The nodes, given each rank's sidecar."""
    return {
        sidecar: Node(number, tuple(rank for rank, own in enumerate(sidecars) if own == sidecar))
        for number, sidecar in enumerate(dict.fromkeys(sidecars))
    }
