"""Notes between the ranks of one replica.

They go through torch's key-value store and not through a collective. Pipeline stages and data-parallel ranks
do not reach a call at the same time, and SGLang calls a backend from several threads. Nothing here waits for
another rank.
"""

import json
from typing import Any

import torch.distributed


class Ranks:
    def __init__(self) -> None:
        self.count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        self._own: Any = None
        self._store: Any = None
        if self.count > 1:
            shared = torch.distributed.distributed_c10d._get_default_store()
            self._store = torch.distributed.PrefixStore("kvsidecar", shared)

    def publish(self, topic: str, note: Any) -> None:
        """It replaces this rank's last note."""
        self._own = note
        if self._store is not None:
            self._store.set(f"note/{torch.distributed.get_rank()}", json.dumps([topic, note]))

    def gather(self, topic: str) -> list[Any] | None:
        """Each rank's last note, or None unless all of them are on this topic."""
        if self._store is None:
            return [self._own]
        names = [f"note/{rank}" for rank in range(self.count)]
        if not self._store.check(names):
            return None
        notes = [json.loads(self._store.get(name)) for name in names]
        return [note for _, note in notes] if all(theirs == topic for theirs, _ in notes) else None

    def announce(self, event: str) -> None:
        if self._store is not None:
            self._store.set(f"event/{event}", "1")

    def has_heard(self, event: str) -> bool:
        return self._store is not None and bool(self._store.check([f"event/{event}"]))
