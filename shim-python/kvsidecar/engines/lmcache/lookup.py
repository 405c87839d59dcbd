"""A lookup client for LMCache's scheduler side that asks the sidecar, with no hop through a worker."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from kvsidecar.engines._layer.client import EngineClient, pin_name
from kvsidecar.engines.lmcache import _needs, _release
from kvsidecar.engines.lmcache._keys import EngineKeys
from kvsidecar.engines.lmcache._release import Config, Metadata
from kvsidecar.engines.lmcache._settings import EngineSettings

ChunkedTokenDatabase: Any = _release.in_process("token_database:ChunkedTokenDatabase")
LookupClientInterface: Any = _release.in_process("lookup_client.abstract_client:LookupClientInterface")


class KVSidecarLookupClient(LookupClientInterface):
    """Finds what `KVSidecarBackend` has stored. With `kvsidecar.async_lookup`, no call waits.

    A hit is pinned until `cancel_lookup`, `close` or the end of the sidecar's --pin-ttl. The pin outlasts
    `clear_lookup_status`, which LMCache calls before the workers have loaded anything.
    """

    def __init__(self, config: Config, metadata: Metadata) -> None:
        _release.RELEASE.check(_needs.LOOKUP_NEEDS)
        settings = EngineSettings.of(config)
        self._client = EngineClient(metadata.model_name, settings, populate=False)
        self._keys = EngineKeys(self._client, config, metadata)
        self._chunks = ChunkedTokenDatabase(config, metadata)
        self._asynchronous = settings.async_lookup
        self._lookups: dict[str, Future[int]] = {}
        # One thread, so that an unpin never overtakes its lookup.
        self._lane = self._client.lane("lookup")
        self._client.announce("LMCache's lookup client", _release.RELEASE)

    def lookup(
        self, token_ids: Any, lookup_id: str, request_configs: dict[str, Any] | None = None
    ) -> int | None:
        """The tokens that every rank has, or None while that is being found out."""
        if self._asynchronous and lookup_id in self._lookups:
            return self.lookup_cache(lookup_id)
        # A copy, as the engine appends to its list.
        tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        count = partial(self._count_tokens, tokens, lookup_id, dict(request_configs or {}))
        lookup = self._lane.submit(count, failed=0)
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
        self._lane.submit(partial(self._client.unpin, pin_name(lookup_id)), failed=None)

    def supports_producer_reuse(self) -> bool:
        return True

    def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.cancel()
        self._lookups.clear()
        self._client.close()

    def _count_tokens(self, tokens: list[int], lookup_id: str, request_configs: dict[str, Any]) -> int:
        ends = [0]
        keys = []
        for _, end, key in self._chunks.process_tokens(tokens, request_configs=request_configs):
            ends.append(end)
            for rank in self._keys.ranks:
                keys += self._keys.layers(key.with_new_worker_id(rank))
        # In this order the leading run ends at the first chunk that any rank lacks.
        found = self._keys.look_up(keys, pin_name(lookup_id))
        return ends[found // (len(self._keys.ranks) * self._keys.per_chunk)]
