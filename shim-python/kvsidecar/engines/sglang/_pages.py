"""SGLang's pages as the sidecar's chunks: their keys, and how long a prefix of them can be restored.

A chunk is one page of one pool on one rank. The rank is in the key and is not a part of the chunk: SGLang
takes the shortest hit over its ranks anyway, and ranks on other nodes have other sidecars.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from kvsidecar import Group, keys
from kvsidecar.client import Buffer
from kvsidecar.engines._layer.audit import DEFAULT_SHARE
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.sglang import _identity, _updates
from kvsidecar.engines.sglang._audits import Auditor

logger = logging.getLogger("kvsidecar")

# Below the sidecar's limits on the items in a request and on a client's views.
_MOST_PAGES = 32_768
_MOST_PREFILLS = 64
_MOST_KEYS = 4 * _MOST_PAGES


@dataclass(frozen=True)
class _Settings(Settings):
    audit: float = DEFAULT_SHARE


class PageKeys(NamedTuple):
    own: list[bytes]
    anchors: list[bytes]
    """The same pages' keys in the full-attention pool."""


class Pages:
    """One rank's connection to the sidecar."""

    def __init__(self, config: Mapping[str, Any], **client_options: Any) -> None:
        settings = _Settings.read(config, shared=True)
        identity = _identity.of_engine(settings.weights_version)
        if identity.chunk_tokens < 16:
            logger.warning(
                "every %d token(s) take up a whole page of the sidecar: start SGLang with --page-size 64",
                identity.chunk_tokens,
            )
        self.client = EngineClient(identity.model, settings, **client_options)
        self.auditor = Auditor(self.client, settings.audit, runtime_context.process_model_config().dtype)
        self._page_tokens = identity.chunk_tokens
        self._namespace = Namespace(self.client, identity, resets=_updates.watch())
        # By the last key of each lookup that fell short: when it did, and by how many tokens.
        self._prefills: dict[bytes, tuple[float, int]] = {}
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

    def put(self, pool: PoolName, pages: PageKeys, buffers: Sequence[Buffer], parent: bytes | None) -> int:
        if not pages.own:
            return 0
        if pool == PoolName.KV:
            # SGLang stores a prompt's last page as soon as it has computed it.
            for began, tokens in filter(None, (self._prefills.pop(key, None) for key in pages.own)):
                self.client.prefill.record(tokens, time.monotonic() - began)
            return self.client.put(pages.own, buffers[: len(pages.own)], parent=parent)
        return self.client.put(pages.own, buffers[: len(pages.own)], anchors=pages.anchors)

    def keys_to_put(self, pool: PoolName, hashes: Sequence[str]) -> PageKeys:
        own = self.keys(pool, hashes)
        anchors = own if pool == PoolName.KV else self.keys(PoolName.KV, hashes)
        # The weights may have begun to change between the two.
        return PageKeys(own[: len(anchors)], anchors[: len(own)])

    def restorable(
        self,
        hashes: Sequence[str],
        others: Sequence[PoolTransfer],
        pin: str | None = None,
        audit: bool = True,
    ) -> list[int]:
        """The prefix lengths, in pages, at which every pool has what it needs. The longest is pinned."""
        hashes = hashes[: _MOST_KEYS // (1 + len(others))]
        chain = self.keys(PoolName.KV, hashes)
        groups = [Group(self.keys(other.name, hashes), _last(other)) for other in others]
        if not chain or any(len(group.keys) != len(chain) for group in groups):
            return []
        cost = self.client.prefill.seconds(len(chain) * self._page_tokens)
        if groups:
            match = self.client.match(chain, groups, pin=pin, recompute_seconds=cost)
            lengths = [*match.shorter, match.chunks] if match.chunks else []
        else:
            lengths = list(range(1, self.client.lookup(chain, pin=pin, recompute_seconds=cost) + 1))
        if missing := len(chain) - max(lengths, default=0):
            self._prefills[chain[-1]] = time.monotonic(), missing * self._page_tokens
            for key in list(self._prefills)[:-_MOST_PREFILLS]:
                self._prefills.pop(key, None)
        return self.auditor.shorten(chain, lengths) if audit else lengths

    def close(self) -> None:
        self._namespace.close()
        self.client.close()


def _last(pool: PoolTransfer) -> int | None:
    """A sliding window or a recurrent state is needed only where the prefix ends."""
    if pool.hit_policy == PoolHitPolicy.ALL_PAGES:
        return None
    if pool.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        return max(1, len(pool.keys or ()))
    raise ValueError(f"kvsidecar does not know the hit policy {pool.hit_policy} of {pool.name}")
