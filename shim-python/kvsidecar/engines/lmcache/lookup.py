"""A lookup client for LMCache's scheduler side that asks the sidecar, with no hop through a worker."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.lookup_client.abstract_client import LookupClientInterface
from lmcache.v1.metadata import LMCacheMetadata
from lmcache.v1.token_database import ChunkedTokenDatabase

from kvsidecar import _namespace
from kvsidecar.engines.lmcache._keys import BATCH, EngineKeys
from kvsidecar.engines.lmcache._settings import EngineSettings


class KVSidecarLookupClient(LookupClientInterface):
    """Finds what `KVSidecarBackend` has stored. With `kvsidecar.async_lookup`, no call waits.

    A hit is pinned until `cancel_lookup`, `close` or the end of the sidecar's --pin-ttl. The pin outlasts
    `clear_lookup_status`, which LMCache calls before the workers have loaded anything.
    """

    def __init__(self, config: LMCacheEngineConfig, metadata: LMCacheMetadata) -> None:
        settings = EngineSettings.of(config)
        self._client = _namespace.connect(metadata.model_name, settings.socket, populate=False)
        self._keys = EngineKeys(self._client, config, metadata)
        self._chunks = ChunkedTokenDatabase(config, metadata)
        self._asynchronous = settings.async_lookup
        self._lookups: dict[str, Future[int]] = {}
        # One thread, so that an unpin never overtakes its lookup.
        self._thread = ThreadPoolExecutor(1, "kvsidecar-lookup")

    def lookup(
        self, token_ids: Any, lookup_id: str, request_configs: dict[str, Any] | None = None
    ) -> int | None:
        """The tokens that every rank has, or None while that is being found out."""
        if self._asynchronous and lookup_id in self._lookups:
            return self.lookup_cache(lookup_id)
        # A copy, as the engine appends to its list.
        tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        lookup = self._thread.submit(self._count_tokens, tokens, lookup_id, dict(request_configs or {}))
        self._lookups[lookup_id] = lookup
        return None if self._asynchronous else lookup.result()

    def lookup_cache(self, lookup_id: str) -> int | None:
        """-1 if there is no such lookup, None while it is in progress, and then its result."""
        if (lookup := self._lookups.get(lookup_id)) is None:
            return -1
        return lookup.result() if lookup.done() else None

    def clear_lookup_status(self, lookup_id: str) -> None:
        self._lookups.pop(lookup_id, None)

    def cancel_lookup(self, lookup_id: str) -> None:
        """Forgets a request that has finished or was aborted, and unpins its hit."""
        if (lookup := self._lookups.pop(lookup_id, None)) is not None:
            lookup.cancel()
        self._thread.submit(self._client.unpin, _pin(lookup_id))

    def supports_producer_reuse(self) -> bool:
        return True

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._lookups.clear()
        self._client.close()

    def _count_tokens(self, tokens: list[int], lookup_id: str, request_configs: dict[str, Any]) -> int:
        ends, keys = [0], []
        for _, end, key in self._chunks.process_tokens(tokens, request_configs=request_configs):
            ends.append(end)
            for rank in self._keys.ranks:
                keys += self._keys.layers(key.with_new_worker_id(rank))
        # In this order the leading run ends at the first chunk that any rank lacks.
        found = self._client.lookup(self._keys.of(keys[:BATCH]), pin=_pin(lookup_id))
        return ends[found // (len(self._keys.ranks) * self._keys.per_chunk)]


def _pin(lookup_id: str) -> str:
    """A request's id comes from the engine's user, and can be longer than the sidecar allows."""
    return hashlib.sha256(lookup_id.encode("utf-8", "surrogatepass")).hexdigest()
