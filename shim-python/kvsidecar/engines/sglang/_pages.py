"""SGLang's pages as the sidecar's chunks: their keys, and how long a prefix of them can be restored.

A chunk is one page of one pool on one rank. The rank is in the key and is not a part of the chunk: SGLang
takes the shortest hit over its ranks anyway, and ranks on other nodes have other sidecars.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.sglang import _identity, _updates

logger = logging.getLogger("kvsidecar")

# Below the sidecar's limits on the items in a request and on a client's views.
_MOST_PAGES = 32_768


class Pages:
    """One rank's connection to the sidecar."""

    def __init__(self, config: Mapping[str, Any], **client_options: Any) -> None:
        settings = Settings.read(config, shared=True)
        identity = _identity.of_engine(settings.weights_version)
        if identity.chunk_tokens < 16:
            logger.warning(
                "every %d token(s) take up a whole page of the sidecar: start SGLang with --page-size 64",
                identity.chunk_tokens,
            )
        self.client = EngineClient(identity.model, settings, **client_options)
        self._page_tokens = identity.chunk_tokens
        self._namespace = Namespace(self.client, identity, resets=_updates.watch())
        self._formats: dict[str, bytes] = {}

    def add_pool(self, pool: PoolName, layout: keys.Value, split: keys.Value) -> None:
        self._formats[pool] = keys.encode([str(pool), layout, split])

    def keys(self, pool: PoolName, hashes: Sequence[str]) -> list[bytes]:
        """The keys of the leading pages that may be cached now, which can be none."""
        if (root := self._namespace.root()) is None:
            return []
        root = keys.derive(root, self._formats[pool])
        return [keys.derive(root, page) for page in hashes[:_MOST_PAGES]]

    def count_loaded(self, pages: int) -> None:
        self.client.count_loaded(pages * self._page_tokens)

    def present(self, pool: PoolName, hashes: Sequence[str], pin: str | None = None) -> int:
        chain = self.keys(pool, hashes)
        return self.client.lookup(chain, pin=pin) if chain else 0

    def restorable(
        self, hashes: Sequence[str], others: Sequence[PoolTransfer], pins: Mapping[str, str]
    ) -> tuple[list[int], dict[str, int]]:
        """Prefix lengths that all pools can restore, in pages, and the longest that each pool can.

        A sliding window or a recurrent state is needed only where the prefix ends, and is stored only at some
        places. Each place costs a lookup, so with such pools only the longest prefix is found.
        """
        longest = {PoolName.KV: self.present(PoolName.KV, hashes, pins.get(PoolName.KV))}
        hashes = hashes[: longest[PoolName.KV]]
        trailing = []
        for other in others:
            if other.hit_policy == PoolHitPolicy.ALL_PAGES:
                longest[other.name] = self.present(other.name, hashes, pins.get(other.name))
            elif other.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                trailing.append(other)
            else:
                raise ValueError(f"kvsidecar does not know the hit policy {other.hit_policy} of {other.name}")
        end = min(longest.values())
        if not trailing:
            return list(range(1, end + 1)), longest

        waiting = list(trailing)
        while end and waiting:
            other = waiting.pop()
            start = max(0, end - max(1, len(other.keys or ())))
            gap = start + self.present(other.name, hashes[start:end], pins.get(other.name))
            if gap < end:
                end = gap
                waiting = list(trailing)
        return [end] if end else [], longest | {other.name: end for other in trailing}

    def close(self) -> None:
        self._namespace.close()
        self.client.close()
