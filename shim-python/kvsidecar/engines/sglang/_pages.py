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
from kvsidecar.engines.sglang._audits import Auditor, keep_latest

logger = logging.getLogger("kvsidecar")

# Below the sidecar's limits on the items in a request and on a client's views.
_MOST_PAGES = 32_768
_MOST_KEYS = 4 * _MOST_PAGES


@dataclass(frozen=True)
class _Settings(Settings):
    audit: float = DEFAULT_SHARE


class Stored(NamedTuple):
    """Counts of leading pages."""

    cached: int
    reported: int
    """What SGLang is to take for stored."""


class PageKeys(NamedTuple):
    own: list[bytes]
    anchors: list[bytes]
    """The same pages' keys in the full-attention pool."""


class Pages:
    """One rank's connection to the sidecar."""

    def __init__(self, config: Mapping[str, Any], **client_options: Any) -> None:
        settings = _Settings.read(config, shared=True)
        identities = _identity.of_engine(settings)
        self._page_tokens: int = _identity.option("page_size")
        if self._page_tokens < 16:
            logger.warning(
                "every %d token(s) take up a whole page of the sidecar: start SGLang with --page-size 64",
                self._page_tokens,
            )
        self.client = EngineClient(_identity.option("model_path"), settings, **client_options)
        self.client.served_name = _identity.option("served_model_name") or ""
        # Each rank has a chain of its own. They would be declined apart, and a hit needs them all.
        self._is_optional = _identity.option("tp_size") * _identity.option("pp_size") == 1
        self.auditor = Auditor(self.client, settings.audit, runtime_context.process_model_config().dtype)
        self._namespace = Namespace(self.client, identities, resets=_updates.watch())
        # By the last key of each lookup that fell short: when it did, and by how many tokens.
        self._prefills: dict[bytes, tuple[float, int]] = {}
        # By the same keys: what an orchestrator expects of the request, to be told once that page is stored.
        self._outlooks: dict[bytes, str] = {}
        self._formats: dict[str, bytes] = {}

    def add_pool(self, pool: PoolName, layout: keys.Value, split: keys.Value) -> None:
        self._formats[pool] = keys.encode([str(pool), layout, split])

    def keys(self, pool: PoolName, hashes: Sequence[str]) -> list[bytes]:
        """The keys of the leading pages that may be cached now, which can be none."""
        return self._derive(self._namespace.root(), pool, hashes)

    def count_loaded(self, pages: int) -> None:
        self.client.count_loaded(pages * self._page_tokens)

    def put(self, pool: PoolName, pages: PageKeys, buffers: Sequence[Buffer], parent: bytes | None) -> Stored:
        if not pages.own:
            return Stored(0, 0)
        if pool == PoolName.KV:
            # SGLang stores a prompt's last page as soon as it has computed it.
            for began, tokens in filter(None, (self._prefills.pop(key, None) for key in pages.own)):
                self.client.prefill.record(tokens, time.monotonic() - began)
        place: dict[str, Any] = {"parent": parent} if pool == PoolName.KV else {"anchors": pages.anchors}
        count = self.client.put(pages.own, buffers[: len(pages.own)], optional=self._is_optional, **place)
        for key in pages.own:
            if outlook := self._outlooks.pop(key, None):
                self.client.hint(key, outlook, None)
        # SGLang warns of each page that is not stored, but to decline one is only to evict it early.
        is_declined = count < len(pages.own) and self._is_optional and self.client.is_connected()
        return Stored(count, len(pages.own) if is_declined else count)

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
        outlook: str | None = None,
    ) -> list[int]:
        """The prefix lengths, in pages, at which every pool has what it needs. The longest is pinned."""
        hashes = hashes[: _MOST_KEYS // (1 + len(others))]
        chain = self.keys(PoolName.KV, hashes)
        groups = [Group(self.keys(other.name, hashes), _last(other)) for other in others]
        if not chain or any(len(group.keys) != len(chain) for group in groups):
            return []
        cost = self.client.prefill.seconds(len(chain) * self._page_tokens)
        lengths = self._look_up(chain, groups, pin, cost)
        if self._copy_older(hashes, others, chain, max(lengths, default=0), cost):
            lengths = self._look_up(chain, groups, pin, cost)
        if missing := len(chain) - max(lengths, default=0):
            self._prefills[chain[-1]] = time.monotonic(), missing * self._page_tokens
            keep_latest(self._prefills)
        if outlook and missing:
            self._outlooks[chain[-1]] = outlook
            keep_latest(self._outlooks)
        elif outlook:
            self.client.hint(chain[-1], outlook, None)
        return self.auditor.shorten(chain, lengths) if audit else lengths

    def close(self) -> None:
        self._namespace.close()
        self.client.close()

    def _derive(self, root: bytes | None, pool: PoolName, hashes: Sequence[str]) -> list[bytes]:
        if root is None:
            return []
        root = keys.derive(root, self._formats[pool])
        return [keys.derive(root, page) for page in hashes[:_MOST_PAGES]]

    def _look_up(
        self, chain: list[bytes], groups: list[Group], pin: str | None, cost: float | None
    ) -> list[int]:
        match = self.client.find(chain, groups, pin, cost)
        return [*match.shorter, match.chunks] if match.chunks else []

    def _copy_older(
        self,
        hashes: Sequence[str],
        others: Sequence[PoolTransfer],
        chain: list[bytes],
        hit: int,
        cost: float | None,
    ) -> bool:
        """Copies the pages after a hit from under their keys of version 1. False if there are none."""
        root = self._namespace.older_root()
        if root is None or hit == len(chain):
            return False
        end = hit + self.client.copy_chain(self._derive(root, PoolName.KV, hashes), chain, hit, cost)
        if end == hit:
            return False
        for other in others:
            older = self._derive(root, other.name, hashes)
            own = self.keys(other.name, hashes)
            for page in Group(own, _last(other)).needed(end):
                self.client.copy_chunk(older[page], own[page], anchors=[chain[page]])
        return True


def _last(pool: PoolTransfer) -> int | None:
    """A sliding window or a recurrent state is needed only where the prefix ends."""
    if pool.hit_policy == PoolHitPolicy.ALL_PAGES:
        return None
    if pool.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        return max(1, len(pool.keys or ()))
    raise ValueError(f"kvsidecar does not know the hit policy {pool.hit_policy} of {pool.name}")
