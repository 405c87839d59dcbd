"""SGLang's pages as the sidecar's chunks: their keys, and how long a prefix of them can be restored.

A chunk is one page of one pool on one rank. The rank is in the key and is not a part of the chunk: SGLang
takes the shortest hit over its ranks anyway, and ranks on other nodes have other sidecars.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from kvsidecar import _namespace, keys
from kvsidecar.engines.sglang import _identity, _weights
from kvsidecar.engines.sglang._settings import Settings

logger = logging.getLogger("kvsidecar")

# Below the sidecar's limits on the items in a request and on a client's views.
_MOST_PAGES = 32_768


class Pages:
    """One rank's connection to the sidecar."""

    def __init__(self, config: Mapping[str, Any], **client_options: Any) -> None:
        settings = Settings.read(config)
        identity = _identity.of_engine(settings.weights_version)
        if identity.chunk_tokens < 16:
            logger.warning(
                "every %d token(s) take up a whole page of the sidecar: start SGLang with --page-size 64",
                identity.chunk_tokens,
            )
        self.client = _namespace.connect(
            identity.model, settings.socket, timeout=settings.timeout, **client_options
        )
        self._model, self._identity = identity.model, identity.root()
        self._namespace = _namespace.Namespace(self.client, identity)
        self._weights = _weights.watch()
        self._weights.namespaces.add(self._namespace)
        self._formats: dict[str, bytes] = {}

    def add_pool(self, pool: PoolName, layout: keys.Value, split: keys.Value) -> None:
        self._formats[pool] = keys.encode([str(pool), layout, split])

    def keys(self, pool: PoolName, hashes: Sequence[str]) -> list[bytes]:
        """The keys of the leading pages that may be cached now, which can be none."""
        if (root := self._root()) is None:
            return []
        root = keys.derive(root, self._formats[pool])
        return [keys.derive(root, page) for page in hashes[:_MOST_PAGES]]

    def _root(self) -> bytes | None:
        if self._weights.unflushed:
            return None
        if self._weights.generation:
            # The namespace's own root would do, except that MLA's ranks read each other's pages.
            return keys.derive(self._identity, _identity.this_launch(), self._weights.generation)
        return self._namespace.root()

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
        hashes, trailing = hashes[: longest[PoolName.KV]], []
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
                end, waiting = gap, list(trailing)
        return [end] if end else [], longest | {other.name: end for other in trailing}

    def clear(self) -> None:
        self.client.clear(_namespace.label(self._model))

    def close(self) -> None:
        self._weights.namespaces.discard(self._namespace)
        self.client.close()
