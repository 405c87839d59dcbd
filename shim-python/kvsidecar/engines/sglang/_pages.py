"""SGLang's pages as the sidecar's chunks: how long a prefix of them can be restored, and storing them."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from kvsidecar import Group, _core
from kvsidecar.client import Buffers
from kvsidecar.engines._layer.audit import DEFAULT_SHARE
from kvsidecar.engines._layer.client import EngineClient, Track
from kvsidecar.engines._layer.foreign import cover
from kvsidecar.engines._layer.ranks import Ranks
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.sglang import _identity
from kvsidecar.engines.sglang._audits import Auditor, Hit, keep_latest
from kvsidecar.engines.sglang._engine import RunningEngine
from kvsidecar.engines.sglang._keys import Keys, Version
from kvsidecar.engines.sglang._others import Foreign, Others, Place, Source, writer_of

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
    version: Version | None
    kept: int = 0
    """So many leading pages need no storing: a hit had them, and another kind of writer has the last."""
    last_kept: bytes | None = None


class Pages:
    """One rank's connection to the sidecar."""

    def __init__(self, config: Mapping[str, Any], **client_options: Any) -> None:
        settings = _Settings.read(config, shared=True)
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
        engine = RunningEngine.of_caller(self.client.guard, settings.timeout)
        self.keys = Keys(self.client, settings, engine)
        self.others = Others(self.client, settings, engine, self.keys)
        computed_in = runtime_context.process_model_config().dtype
        self.auditor = Auditor(self.client, settings.audit, computed_in, Ranks(), self.others)
        # By the last key of each lookup that fell short: when it did, and by how many tokens.
        self._prefills: dict[bytes, tuple[float, int]] = {}
        # By the same keys: what an orchestrator expects of the request, to be told once that page is stored.
        self._outlooks: dict[bytes, str] = {}

    def keys_to_get(self, pool: PoolName, hashes: Sequence[str]) -> list[Place]:
        """Where the leading pages are that may be loaded now, which can be none."""
        version = self.keys.version()
        if version is None or not self.keys.confirm_load(version):
            return []
        hashes = hashes[:_MOST_PAGES]
        return self.others.places(self.others.remembered(hashes), version, pool, hashes)

    def keys_to_put(self, pool: PoolName, hashes: Sequence[str]) -> PageKeys:
        """The keys of the leading pages that may be stored now, which can be none."""
        version = self.keys.version()
        if version is None:
            return PageKeys([], [], None)
        hashes = hashes[:_MOST_PAGES]
        own = self.keys.own(version, pool, hashes)
        anchors = own if pool == PoolName.KV else self.keys.own(version, PoolName.KV, hashes)
        kept = self.others.last_foreign(hashes) if pool == PoolName.KV else (0, None)
        return PageKeys(own, anchors, version, *kept)

    def parent_of(self, pool: PoolName, before: str) -> bytes | None:
        """The key under which the pool has the page with this hash."""
        page = self.keys_to_put(pool, [before])
        return page.last_kept or next(iter(page.own), None)

    def confirm(self, pages: PageKeys) -> bool:
        """Whether pages that have been computed by now are what their keys say. Ask before each `put`."""
        return pages.version is not None and self.keys.confirm_save(pages.version)

    def count_loaded(self, pages: int) -> None:
        self.client.count_loaded(pages * self._page_tokens)

    def put(self, pool: PoolName, pages: PageKeys, buffers: Buffers, parent: bytes | None) -> Stored:
        # A decoder's pages build on a prefiller's, whose weights it cannot see.
        if _identity.option("disaggregation_mode") == "decode":
            return Stored(0, len(pages.own))
        if pool == PoolName.KV:
            # SGLang stores a prompt's last page as soon as it has computed it.
            lasts = filter(self._prefills.__contains__, pages.own)
            for began, tokens in filter(None, (self._prefills.pop(key, None) for key in lasts)):
                self.client.prefill.record(tokens, time.monotonic() - began)
        new, parent = slice(pages.kept, len(pages.own)), pages.last_kept or parent
        place: dict[str, Any] = {"parent": parent} if pool == PoolName.KV else {"anchors": pages.anchors}
        count = pages.kept + self.client.put(
            pages.own[new], buffers[new], optional=self._is_optional, **place
        )
        for key in filter(self._outlooks.__contains__, pages.own):
            if outlook := self._outlooks.pop(key, None):
                self.client.hint(key, outlook, None)
        # SGLang warns of each page that is not stored, but to decline one is only to evict it early.
        is_declined = count < len(pages.own) and self._is_optional and self.client.is_connected()
        return Stored(count, len(pages.own) if is_declined else count)

    def restorable(
        self,
        hashes: Sequence[str],
        others: Sequence[PoolTransfer],
        pin: str | None = None,
        is_continued: bool = False,
        outlook: str | None = None,
    ) -> list[int]:
        """The prefix lengths, in pages, at which every pool has what it needs. The longest is pinned."""
        version = self.keys.version()
        if version is None or not hashes:
            return []
        hashes = hashes[:_MOST_PAGES]
        older = self.others.older_sources(version, hashes) if self.auditor.can_compare() else []
        foreign = [] if others else self.others.foreign(version, hashes)
        options: list[Sequence[Source]] = [[None] * len(hashes), *older][: _core.CHAINS - len(foreign)]
        hashes = hashes[: _MOST_KEYS // (1 + len(others)) // len(options)]
        chains = [self._chain(option[: len(hashes)], version, hashes, others) for option in options]
        own, _ = chains[0]
        cost = self.client.prefill.seconds(len(own) * self._page_tokens)
        if foreign:
            sources = self._relay(options, [chain for chain, _ in chains], foreign, pin, cost)
            lengths = list(range(1, len(sources) + 1))
        else:
            matches = self.client.find(chains, pin, cost)
            option, match = max(zip(options, matches, strict=True), key=lambda pair: pair[1].chunks)
            sources, lengths = option[: match.chunks], [*match.shorter, match.chunks]
        pages = len(sources)
        self.others.forget(hashes[pages:])
        places = (
            self.others.places(sources, version, PoolName.KV, hashes[:pages]) if any(sources) else own[:pages]
        )
        if not pages or not self.auditor.allows(
            Hit(own[:pages], places, list(map(writer_of, sources))), is_continued
        ):
            self._expect(own[-1], len(own), outlook)
            return []
        self._expect(own[-1], len(own) - pages, outlook)
        self.others.remember(sources, hashes[:pages])
        return lengths

    def _relay(
        self,
        options: Sequence[Sequence[Source]],
        chains: Sequence[Sequence[bytes]],
        foreign: Sequence[Foreign],
        pin: str | None,
        cost: float | None,
    ) -> Sequence[Source]:
        """Where each leading page is, under whichever writer."""
        size, first = self._page_tokens, foreign[0].tokens.start
        starts = range(first, first + len(chains[0]) * size, size)
        tracks = [Track(chain, (), first, size) for chain in chains]
        tracks += [one.chain.track(one.tokens) for one in foreign]
        return [
            options[track][page]
            if track < len(options)
            else Foreign(foreign[track - len(options)].chain, range(starts[page], starts[page] + size))
            for page, track in enumerate(cover(self.client.relay(tracks, pin, cost).legs, starts))
        ]

    def _chain(
        self,
        sources: Sequence[Source],
        version: Version,
        hashes: Sequence[str],
        others: Sequence[PoolTransfer],
    ) -> tuple[list[bytes], list[Group]]:
        def keys_of(pool: PoolName) -> list[bytes]:
            return [
                key for key in self.others.places(sources, version, pool, hashes) if isinstance(key, bytes)
            ]

        return keys_of(PoolName.KV), [Group(keys_of(one.name), _last(one)) for one in others]

    def _expect(self, last: bytes, missing: int, outlook: str | None) -> None:
        """Notes what is to be done once SGLang has stored a prompt's last page."""
        if missing:
            self._prefills[last] = time.monotonic(), missing * self._page_tokens
            keep_latest(self._prefills)
        if outlook and missing:
            self._outlooks[last] = outlook
            keep_latest(self._outlooks)
        elif outlook:
            self.client.hint(last, outlook, None)


def _last(pool: PoolTransfer) -> int | None:
    """A sliding window or a recurrent state is needed only where the prefix ends."""
    if pool.hit_policy == PoolHitPolicy.ALL_PAGES:
        return None
    if pool.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        return max(1, len(pool.keys or ()))
    raise ValueError(f"kvsidecar does not know the hit policy {pool.hit_policy} of {pool.name}")
