"""Notes between the ranks of one replica.

They go through torch's key-value store and not through a collective. Pipeline stages and data-parallel ranks
do not reach a call at the same time, and an engine calls a module from several threads.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed

POLL_SECONDS = 0.0005


class Ranks:
    """It listens to the ranks that are its `members`, which by default are all. Nothing in it waits."""

    def __init__(self, members: range | None = None) -> None:
        everyone = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        self._members = members or range(everyone)
        self.count = len(self._members)
        self._own: dict[str, Any] = {}
        self.store: Any = None
        if everyone > 1:
            shared = torch.distributed.distributed_c10d._get_default_store()
            self.store = torch.distributed.PrefixStore("kvsidecar", shared)

    def publish(self, topic: str, note: Any) -> None:
        """It replaces this rank's last note on the topic."""
        self._own[topic] = note
        if self.store is not None:
            self.store.set(f"{topic}/{torch.distributed.get_rank()}", json.dumps(note))

    def gather(self, topic: str) -> list[Any] | None:
        """Each member's last note, or None unless all have one."""
        if self.count == 1:
            return [self._own[topic]] if topic in self._own else None
        names = [f"{topic}/{rank}" for rank in self._members]
        return list(map(json.loads, self.store.multi_get(names))) if self.store.check(names) else None

    def announce(self, event: str) -> None:
        if self.store is not None:
            self.store.set(f"event/{event}", "1")

    def has_heard(self, event: str) -> bool:
        return self.store is not None and bool(self.store.check([f"event/{event}"]))


class RollCall:
    """Lets any rank ask all of them a question, which each answers on a thread. Every rank must make one."""

    def __init__(self, ranks: Ranks, answer: Callable[[], Any]) -> None:
        self._ranks = ranks
        self._answer = answer
        if ranks.count > 1:
            # A connection serves one call at a time, and this thread's calls wait.
            store = ranks.store.clone()
            threading.Thread(target=self._serve, args=[store], name="kvsidecar-roll", daemon=True).start()

    def ask(self, patience: float) -> list[Any] | None:
        """What each rank found at some time after this call began, or None if one did not say in time."""
        if self._ranks.count == 1:
            return [self._answer()]
        deadline = time.monotonic() + patience
        number = self._ranks.store.add("calls", 1)
        self._ranks.store.set(f"call/{number}", "1")
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            notes = self._ranks.gather("answer")
            if notes and all(answered >= number for answered, _ in notes):
                self._ranks.store.delete_key(f"call/{number}")
                return [answer for _, answer in notes]
        return None

    def _serve(self, store: Any) -> None:
        """One answer serves all the calls so far. The thread ends with the store."""
        answered = 0
        with contextlib.suppress(RuntimeError):
            while True:
                with contextlib.suppress(torch.distributed.DistStoreError):
                    store.wait([f"call/{answered + 1}"], timedelta(days=1))
                answered = store.add("calls", 0)
                self._ranks.publish("answer", [answered, self._answer()])
