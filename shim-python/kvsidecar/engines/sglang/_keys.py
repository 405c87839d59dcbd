"""The keys of SGLang's pages: under the engine's exact identity, and under those of older writers.

A chunk is one page of one pool on one rank. The rank is in the key and is not a part of the chunk: SGLang
takes the shortest hit over its ranks anyway, and ranks on other nodes have other sidecars.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace, chunk_key
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import private
from kvsidecar.engines._older import Writer
from kvsidecar.engines._older import sglang as older_keys
from kvsidecar.engines.sglang import _identity
from kvsidecar.engines.sglang._audits import keep_latest
from kvsidecar.engines.sglang._engine import RunningEngine

_MOST_REMEMBERED = 65_536

Source = Sequence[Writer | None]
"""For each of some pages, the older writer under whose key to look for it, or None for the engine itself."""


class Version(NamedTuple):
    """The engine as it is with one set of weights."""

    weights: str
    root: bytes


class Keys:
    def __init__(self, client: EngineClient, settings: Settings, engine: RunningEngine | None) -> None:
        self._client = client
        self._engine = engine
        self._fields = _identity.of_launch() | {"weights_version": settings.weights_version}
        self._fields |= engine.fields if engine else {}
        self._dtype = str(runtime_context.process_model_config().dtype)
        self._page_tokens: int = _identity.option("page_size")
        self._version: Version | None = None
        self._formats: dict[str, bytes] = {}
        reads_older = settings.older_keys and engine and not engine.was_running
        self._writers = older_keys.writers(client, settings) if reads_older else None
        # By their hashes, the pages that lookups have found under an older writer's keys.
        self._older_pages: dict[bytes, Writer] = {}

    def add_pool(self, pool: PoolName, layout: keys.Value, split: keys.Value) -> None:
        self._formats[pool] = keys.encode([str(pool), layout, split])

    def version(self) -> Version | None:
        """None while nothing may be cached."""
        weights = self._engine.updates.checksum() if self._engine else _unseen_weights()
        if weights is None:
            return None
        version = self._version
        if version is None or version.weights != weights:
            fields = self._fields | {"weights": weights}
            identity = keys.Identity("", None, self._dtype, None, self._page_tokens, extra=fields)
            version = self._version = Version(weights, Namespace(self._client, identity).root())
        return version

    def confirm_load(self, version: Version) -> bool:
        """Whether this rank still has these weights."""
        return self._engine is None or self._engine.updates.confirm_load(version.weights)

    def confirm_save(self, version: Version) -> bool:
        """Whether every rank still has them."""
        return self._engine is None or self._engine.updates.confirm_save(version.weights)

    def own(self, version: Version, pool: PoolName, hashes: Sequence[str]) -> list[bytes]:
        root = keys.derive(version.root, self._formats[pool])
        return [chunk_key(root, bytes.fromhex(page)) for page in hashes]

    def under(self, source: Source, version: Version, pool: PoolName, hashes: Sequence[str]) -> list[bytes]:
        """A writer that may no longer be read gives way to the engine itself."""
        chains: dict[Writer | None, list[bytes]] = {
            writer: older_keys.page_keys(root, self._formats[pool], hashes)
            for writer, root in self._older(version)
            if writer in source
        }
        if any(writer not in chains for writer in source):
            chains[None] = self.own(version, pool, hashes)
        return [chains[writer if writer in chains else None][page] for page, writer in enumerate(source)]

    def older_sources(self, version: Version, hashes: Sequence[str]) -> list[Source]:
        """Where else a lookup may find these pages."""
        writers = self._older(version)
        if not writers or (self._engine and self._engine.requests.has_waiting_media()):
            return []
        sources: list[Source] = [[writer] * len(hashes) for writer, _ in writers]
        # SGLang does not store again what it has loaded, so the engine's own pages go on from older ones.
        mixed = self.remembered(hashes)
        return [*sources, mixed] if len(set(mixed)) > 1 else sources

    def remember(self, source: Source, hashes: Sequence[str]) -> None:
        """Notes where a hit was found, since SGLang's loads name only the pages."""
        if not self._older_pages and not any(source):
            return
        for writer, page in zip(source, map(bytes.fromhex, hashes), strict=True):
            self._older_pages.pop(page, None)
            if writer:
                self._older_pages[page] = writer
        if len(self._older_pages) > 2 * _MOST_REMEMBERED:
            keep_latest(self._older_pages, _MOST_REMEMBERED)

    def remembered(self, hashes: Sequence[str]) -> Source:
        writers = (self._older_pages.get(bytes.fromhex(page)) for page in hashes)
        return [writer if writer and writer.is_right else None for writer in writers]

    def _older(self, version: Version) -> list[tuple[Writer, bytes]]:
        if self._writers is None or self._engine is None or version.weights != self._engine.updates.first:
            return []
        return self._writers.of_request(None)


@functools.cache
def _unseen_weights() -> str:
    return private("its connector was not made by SGLang's scheduler, and cannot see the model")
