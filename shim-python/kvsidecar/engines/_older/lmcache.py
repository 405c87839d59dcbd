"""The keys of a program that makes its own `LMCacheEngine`, whose model cannot be seen.

Such a program writes under version 2, and reads version 1 too. It chooses its tags itself, so its chunks need
no proof. What an inference engine stored under these keys cannot be proved, and no engine reads it.
"""

import contextlib
import dataclasses
import logging
import time
from concurrent.futures import wait
from typing import NamedTuple

from kvsidecar import keys
from kvsidecar.engines._layer import background
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._older import OlderWriter, by_content, files

logger = logging.getLogger("kvsidecar")


class Root(NamedTuple):
    root: bytes
    has_name: bool
    """Whether a key has the model's name."""

    def key(self, model: str, chunk_hash: int, rank: int, layer: int | None, tags: dict[str, str]) -> bytes:
        return keys.derive(self.root, model if self.has_name else "", chunk_hash, rank, layer, tags)


class ProgramRoots:
    """`unweighted` has the model's name, and no revision."""

    def __init__(
        self, client: EngineClient, unweighted: keys.Identity, settings: Settings, keys_per_chunk: int
    ) -> None:
        self._patient_until = time.monotonic() + settings.timeout
        self._roots = background.start(lambda: _identify(client, unweighted, settings, keys_per_chunk))

    def get(self) -> list[Root]:
        """The one to write under comes first. There are none until the model's files have been read.

        It waits for that only within the first timeout of its life.
        """
        if not self._roots.done():
            wait([self._roots], max(0.0, self._patient_until - time.monotonic()))
        return self._roots.result() if self._roots.done() else []


def _identify(
    client: EngineClient, unweighted: keys.Identity, settings: Settings, keys_per_chunk: int
) -> list[Root]:
    content, revision = files.of_model(unweighted.model, None, settings)
    if revision is None:
        message = "only its name identifies the model %r: if its weights change, set weights_version"
        logger.warning(message, unweighted.model)
    first = dataclasses.replace(unweighted, revision=revision)
    second = by_content(first, content) if content else first
    # This describes the identity to the sidecar, unless the client has been closed meanwhile.
    with contextlib.suppress(ValueError):
        Namespace(client, second, keys_per_chunk)
    roots = [Root(OlderWriter(2, second).root_for(settings.tenant), has_name=not content)]
    if content and settings.older_keys and not settings.tenant:
        roots.append(Root(OlderWriter(1, first).root_for(None), has_name=True))
    return roots
