"""The writers that an SGLang reads beside itself, and under whose keys it has found which pages."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

import psutil  # type: ignore[import-untyped]
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvsidecar.engines._layer import family
from kvsidecar.engines._layer.checkpoint import Load
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.conversion import Placement, RankCache, Read
from kvsidecar.engines._layer.family import Family, Member
from kvsidecar.engines._layer.files import LoadedFiles
from kvsidecar.engines._layer.foreign import ForeignChain, ForeignWriter
from kvsidecar.engines._layer.layouts import Layout
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines._layer.writers import Writer, Writers
from kvsidecar.engines._older import OlderWriter
from kvsidecar.engines._older import sglang as older_keys
from kvsidecar.engines.sglang import _layouts
from kvsidecar.engines.sglang._engine import RunningEngine
from kvsidecar.engines.sglang._identity import option
from kvsidecar.engines.sglang._keys import Keys, Version, label_of

_MOST_REMEMBERED = 65_536
_POLL_SECONDS = 0.05
# These read the model's own files, and nothing else.
_STOCK_LOADERS = {"auto", "fastsafetensors", "instanttensor", "layered", "mistral", "pt", "safetensors"}


class Foreign(NamedTuple):
    """Some pages of a prompt, which a writer of another kind has."""

    chain: ForeignChain
    tokens: range

    @property
    def last_key(self) -> bytes:
        return self.chain.keys[(self.tokens.stop - 1) // self.chain.chunk_tokens]

    def read(self, page_ids: Sequence[int] = ()) -> Read:
        """Into these pages of the pool."""
        return self.chain.of_chain(self.tokens, [Placement(self.tokens.start, option("page_size"), page_ids)])


Source: TypeAlias = OlderWriter | Foreign | None
"""Where one page is. None is under the engine's own key."""
Place: TypeAlias = bytes | Foreign
"""The same, with the key of a page that is stored as this engine would store it."""


class Others:
    def __init__(
        self, client: EngineClient, settings: Settings, engine: RunningEngine | None, keys: Keys
    ) -> None:
        self._client = client
        self._settings = settings
        self._engine = engine
        self._keys = keys
        has_equal = partial(family.has_equal, client, self._first_namespace)
        self._loaded = LoadedFiles(_load(), settings, has_equal)
        reads_older = settings.older_keys and engine and not engine.was_running
        self._writers = Writers(client, older_keys.finder(settings, self._loaded) if reads_older else list)
        self.cache = RankCache([], 0)
        # By their hashes, the pages that lookups have found under other writers' keys.
        self._found: dict[str, OlderWriter | Foreign] = {}

    def join_family(self, find_pool: Callable[[], _layouts.Pool], format_of: Callable[[int], bytes]) -> None:
        """`format_of` gives the full-attention pool's format on each rank."""
        if (engine := self._engine) is None:
            return

        def describe() -> Member:
            family.check_setting(self._settings, option("enable_deterministic_inference"))
            if engine.was_running:
                raise Unseen("its backend was attached after its start")
            _layouts.check_plain(engine.runner)
            pool = find_pool()
            cached, kind = _layouts.describe(engine.runner, pool)
            self.cache = RankCache(cached, pool.rank)
            if not self._client.calibrate(self.cache.sample(), method=self._settings.copy_method):
                raise Unseen("its device cannot make strided copies")
            labels = tuple(label_of(format_of(rank)).hex() for rank in range(pool.ranks))
            layout = Layout((kind,), labels, option("page_size"), option("page_size"))
            name = f"{self._keys.fields['engine']!s} on {option('tp_size')} rank(s)"
            return Member(name, _layouts.traits(engine.runner, self._keys.fields), layout)

        Family(self._client, self._first_namespace, self._writers, describe, self._loaded)

    def older_sources(self, version: Version, hashes: Sequence[str]) -> list[Sequence[Source]]:
        """Where else a lookup may find these pages, stored as this engine would store them."""
        writers = [writer for writer, _ in self._readable(version) if isinstance(writer, OlderWriter)]
        if not writers or (self._engine and self._engine.requests.has_waiting_media()):
            return []
        sources: list[Sequence[Source]] = [[writer] * len(hashes) for writer in writers]
        # SGLang does not store again what it has loaded, so the engine's own pages go on from older ones.
        mixed = [one if isinstance(one, OlderWriter) else None for one in self.remembered(hashes)]
        return [*sources, mixed] if len(set(mixed)) > 1 else sources

    def foreign(self, version: Version, hashes: Sequence[str]) -> list[Foreign]:
        """These pages under each writer of another kind. Only plain text has any."""
        writers = [(one, root) for one, root in self._readable(version) if isinstance(one, ForeignWriter)]
        if not writers or not self._engine or not (prompt := self._engine.requests.prompts.find(hashes[-1])):
            return []
        end, size = prompt.pages[hashes[-1]] + 1, option("page_size")
        return [
            Foreign(prompt.under(*writer), range((end - len(hashes)) * size, end * size))
            for writer in writers
        ]

    def places(
        self, sources: Sequence[Source], version: Version, pool: PoolName, hashes: Sequence[str]
    ) -> list[Place]:
        """A writer that may no longer be read gives way to the engine itself."""
        if not any(sources):
            return list(self._keys.own(version, pool, hashes))
        roots = dict(self._readable(version))
        places: list[Place] = []
        for source, page, own in zip(sources, hashes, self._keys.own(version, pool, hashes), strict=True):
            if isinstance(source, OlderWriter) and source in roots:
                places += older_keys.page_keys(roots[source], self._keys.formats[pool], [page])
            else:
                places.append(source if isinstance(source, Foreign) and source.chain.writer in roots else own)
        return places

    def remember(self, sources: Sequence[Source], hashes: Sequence[str]) -> None:
        """Notes where a hit was found, since SGLang's loads name only the pages."""
        if not self._found and not any(sources):
            return
        for source, page in zip(sources, hashes, strict=True):
            self._found.pop(page, None)
            if source:
                self._found[page] = source
        if len(self._found) > 2 * _MOST_REMEMBERED:
            self._found = dict(list(self._found.items())[-_MOST_REMEMBERED:])

    def remembered(self, hashes: Sequence[str]) -> list[Source]:
        if not self._found:
            return [None] * len(hashes)
        sources = map(self._found.get, hashes)
        return [source if (writer := writer_of(source)) and writer.is_right else None for source in sources]

    def forget(self, hashes: Sequence[str]) -> None:
        """For the pages that a lookup has missed, which the engine must then store itself."""
        for page in hashes if self._found else ():
            self._found.pop(page, None)

    def last_foreign(self, hashes: Sequence[str]) -> tuple[int, bytes | None]:
        """How many pages lead up to the last that another kind of writer has, and its key there."""
        sources = self.remembered(hashes) if self._found else []
        for count in range(len(sources), 0, -1):
            if isinstance(source := sources[count - 1], Foreign):
                return count, source.last_key
        return 0, None

    def _readable(self, version: Version) -> list[tuple[Writer, bytes]]:
        if self._engine is None or version.weights != self._engine.updates.first:
            return []
        return self._writers.of_request(None)

    def _first_namespace(self) -> Namespace:
        """It waits until every rank has read its weights."""
        assert self._engine is not None
        while (version := self._keys.version()) is None or version.weights != self._engine.updates.first:
            if self._client.is_closed:
                raise Unseen("it has ended")
            time.sleep(_POLL_SECONDS)
        return version.namespace


def writer_of(source: Source) -> Writer | None:
    return source.chain.writer if isinstance(source, Foreign) else source


def runs(places: Sequence[Place]) -> Iterator[tuple[range, list[bytes] | Foreign]]:
    """Pages in a row that one read can take, with their places in the list."""
    first = 0
    writers = [place.chain.writer if type(place) is Foreign else None for place in places]
    for _, group in groupby(writers):
        pages = range(first, first + len(list(group)))
        first = pages.stop
        start, end = places[pages.start], places[pages[-1]]
        if isinstance(start, Foreign) and isinstance(end, Foreign):
            # Pages may have been found for several prompts, and only the last one's has them all.
            yield pages, Foreign(end.chain, range(start.tokens.start, end.tokens.stop))
        else:
            yield pages, [place for place in places[pages.start : pages.stop] if isinstance(place, bytes)]


def _load() -> Load | None:
    """Call it while the engine starts, since an update of the weights changes its options."""
    if option("load_format") not in _STOCK_LOADERS:
        return None
    # Unlike vLLM's, its default does not look for Mistral's files.
    format = "hf" if option("load_format") == "auto" else option("load_format")
    began = psutil.Process().create_time()
    return Load(option("model_path"), option("revision"), began, format, option("download_dir"))
