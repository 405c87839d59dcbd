"""The writers that an engine may read beside itself, and what their proofs have shown.

A writer is trusted only once the engine has computed one of its hits itself, and found the two alike.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from kvsidecar import _core
from kvsidecar.engines._layer import background
from kvsidecar.engines._layer.client import EngineClient

logger = logging.getLogger("kvsidecar")

# One of a lookup's chains is the engine's own.
_MOST_READ = _core.CHAINS - 1


class Writer(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_right: bool | None = None
        """None until a proof has ended. Only then may a hit be loaded."""
        self.refusal: str | None = None
        self.reader = "this engine"

    @abstractmethod
    def root(self, tenants: Sequence[str]) -> bytes | None:
        """The start of its keys for a request of these tenants, or None if it has no such keys."""

    def conclude(self, mismatch: str | None) -> None:
        """Takes the result of a proof, or of a later audit. One mismatch is final."""
        if mismatch is not None and self.is_right is not False:
            self.refusal = f"{self.reader} does not read the chunks of {self.name}, since {mismatch}"
            self.is_right = False
            logger.warning("%s", self.refusal)
        elif self.is_right is None:
            logger.info("%s reads the chunks of %s, which agree with its own", self.reader, self.name)
            self.is_right = True


class Writers:
    """`find` gives those that are known from the start. It runs in the background."""

    def __init__(self, client: EngineClient, find: Callable[[], Sequence[Writer]] = list) -> None:
        def add_found() -> None:
            with client.guard:
                self.all.extend(find())

        self._client = client
        self.all: list[Writer] = []
        """The first come first when there are too many."""
        self._found = background.start(add_found)

    def wait(self) -> None:
        self._found.result()

    def of_request(self, tenant: str | None) -> list[tuple[Writer, bytes]]:
        """Each writer to look under, with its root for a request that names this tenant."""
        tenants = self._client.tenants(tenant)
        trusted = sorted(
            (one for one in self.all if one.is_right is not False), key=lambda one: not one.is_right
        )
        return [(writer, root) for writer in trusted if (root := writer.root(tenants))][:_MOST_READ]
