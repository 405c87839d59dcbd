"""The older writers that an engine may read, and what their proofs have shown."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from kvsidecar import keys
from kvsidecar.engines._layer import background
from kvsidecar.engines._layer.client import EngineClient

logger = logging.getLogger("kvsidecar")


@dataclass(eq=False)
class Writer:
    version: int
    identity: keys.Identity
    is_right: bool | None = None
    """None until a proof has ended. Only then may a hit be loaded."""

    def __post_init__(self) -> None:
        self._root = keys.derive(self.identity.root(), 0)

    def root(self, tenant: str | None) -> bytes:
        return keys.derive(self._root, "tenant", tenant) if tenant else self._root

    def conclude(self, mismatch: str | None) -> None:
        """Takes the result of a proof, or of a later audit. One mismatch is final."""
        if mismatch is not None:
            message = "chunks under keys of version %d are not read, since they differ from this engine's: %s"
            logger.warning(message, self.version, mismatch)
            self.is_right = False
        elif self.is_right is None:
            logger.info(
                "chunks under keys of version %d agree with this engine's, and are read", self.version
            )
            self.is_right = True


class Writers:
    """`identify` gives each version's identity. It runs in the background, and nothing waits for it."""

    def __init__(self, client: EngineClient, identify: Callable[[], Mapping[int, keys.Identity]]) -> None:
        def find() -> list[Writer]:
            with client.guard:
                return [Writer(*version) for version in sorted(identify().items(), reverse=True)]
            return []

        self._client = client
        self._writers: Future[list[Writer]] = background.start(find)

    def wait(self) -> None:
        self._writers.result()

    def of_request(self, tenant: str | None) -> list[tuple[Writer, bytes]]:
        """Each writer to look under, with its root for a request that names this tenant."""
        tenants = self._client.tenants(tenant)
        # These keys have one name, which could be that of another engine's request.
        if len(tenants) > 1 or not self._writers.done():
            return []
        name = next(iter(tenants), None)
        trusted = [writer for writer in self._writers.result() if writer.is_right is not False]
        return [(writer, writer.root(name)) for writer in trusted if writer.version > 1 or not name]


def by_content(first: keys.Identity, weights: str, **extra: keys.Value) -> keys.Identity:
    """Version 2 is version 1 with the weights' fingerprint in the place of a name and a revision.

    `extra` replaces the other entries that have a path in them.
    """
    entries = {**first.extra, **extra, "weights": weights}
    return dataclasses.replace(first, model="", revision=None, extra=entries)


def without_paths(config: object) -> object:
    """A transformers configuration, as plain data, without the folder that it was read from."""
    if not isinstance(config, dict):
        return config
    ignored = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
    return {name: without_paths(value) for name, value in config.items() if name not in ignored}
