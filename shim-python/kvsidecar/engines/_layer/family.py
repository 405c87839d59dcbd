"""Finds the other kinds of engine that serve the same model, and makes this one known to them.

Engines are of one family if they have loaded the same files, and differ only in what is known to change
nothing but the layout of their KV. Each kind has a description in one of a few chunks whose keys follow from
the files, so it reaches the tiers and the next pod as any chunk does. A family only says whom to try.
"""

import contextlib
import json
import logging
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from kvsidecar import keys
from kvsidecar.engines._layer import background
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.files import Fingerprints
from kvsidecar.engines._layer.foreign import ForeignWriter
from kvsidecar.engines._layer.layouts import Layout
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import Unseen, is_private
from kvsidecar.engines._layer.writers import Writers

logger = logging.getLogger("kvsidecar")

_SLOTS = 16
_SLOTS_AT_ONCE = 8
_TICK_SECONDS = 1.0
_LEAST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
# A tier sees none of the pool's hits, so it would evict a description that was stored only once.
_RENEW_SECONDS = 60.0


class Member(NamedTuple):
    """What an engine says of itself."""

    name: str
    traits: Mapping[str, keys.Value]
    """All that must be equal beside the files, under names that mean the same in every engine."""
    layout: Layout


class _Description(NamedTuple):
    name: str
    identity: str
    traits: dict[str, str]
    layout: Layout
    published_at: float

    @property
    def writer(self) -> tuple[str, tuple[str, ...]]:
        return self.identity, self.layout.labels


class Family:
    """It works on a thread of its own, and adds to `writers`.

    `describe` raises `Unseen` if the engine can have no family. The other two may take long. They give the
    namespace that it started with, and the fingerprints of the files that it has loaded, if that is sure.
    Until it is, they are asked again.
    """

    def __init__(
        self,
        client: EngineClient,
        find_namespace: Callable[[], Namespace],
        writers: Writers,
        describe: Callable[[], Member],
        find_files: Callable[[], Fingerprints | None],
    ) -> None:
        self._client = client
        self._namespace: Namespace | None = None
        self._writers = writers
        self._lock = threading.Lock()
        self._slots: list[bytes] = []
        self._known: set[tuple[str, tuple[str, ...]]] = set()
        self._refreshed_at = float("-inf")
        self._published_at = time.monotonic()
        self._own: _Description | None = None
        self._obstacle: str | None = None
        # It reads the engine, which it must not do on another thread.
        member: Member | Exception
        try:
            member = describe()
        except Exception as error:
            member = error
        self._lacks_files = False
        self._try_to_join = partial(self._join, member, find_namespace, find_files)
        self._joined = background.start(self._try_to_join)
        threading.Thread(target=self._follow, name="kvsidecar-family", daemon=True).start()

    def wait(self) -> None:
        """Returns once the engine knows the writers that were there when it started."""
        self._joined.result()

    def refresh(self) -> None:
        """Looks for new writers, unless it has just done so. It may wait for a tier."""
        with self._lock:
            if self._own is None or time.monotonic() < self._refreshed_at + _LEAST_PAUSE:
                return
            listed = _read(self._client, self._slots)
            for other in sorted(filter(None, listed.values()), key=lambda one: one.published_at):
                self._learn(self._own, other)
            taken = [slot for slot, other in listed.items() if other and other.writer == self._own.writer]
            if not taken or time.monotonic() > self._published_at + _RENEW_SECONDS:
                slot = taken[0] if taken else _choose_slot(self._own, listed)
                self._publish(self._own, self._slots[slot], is_replacing=slot in listed)
            self._refreshed_at = time.monotonic()
            self.report()

    def report(self) -> None:
        """Tells the sidecar whom the engine does not read, which its thread does once a second."""
        if self._namespace:
            reasons = [self._obstacle, *(one.refusal for one in list(self._writers.all))]
            self._namespace.set_unshared(list(filter(None, reasons)))

    def _join(
        self,
        member: Member | Exception,
        find_namespace: Callable[[], Namespace],
        find_files: Callable[[], Fingerprints | None],
    ) -> None:
        with contextlib.suppress(Unseen, ValueError):
            namespace = self._namespace = self._namespace or find_namespace()
            self._lacks_files = False
            try:
                files, _ = find_files() or (None, None)
                self._lacks_files = files is None
                # A model is erased by its files, so an engine with no family names them too.
                if files:
                    _add_field(namespace, "files", files)
                if isinstance(member, Exception):
                    raise member
                self._enter(member, namespace, files)
                self._obstacle = None
            except Exception as error:
                reason = error if isinstance(error, Unseen) else f"it cannot be described: {error!r}"
                text = f"{namespace.identity.extra['engine']!s} shares only with its equals, since {reason}"
                if text != self._obstacle:
                    logger.info("%s", text)
                self._obstacle, self._refreshed_at = text, time.monotonic()
            self.refresh()

    def _enter(self, member: Member, namespace: Namespace, files: str | None) -> None:
        if is_private(namespace.identity):
            raise Unseen("its identity is private to its launch")
        if files is None:
            raise Unseen("its weights are not sure to be those of files that it can read")
        root = namespace.identity.root().hex()
        traits = {name: keys.derive(b"", value).hex()[:16] for name, value in member.traits.items()}
        self._slots = _slots(self._client, files)
        name = f"{member.name} [{keys.derive(b'', root, member.layout.labels).hex()[:8]}]"
        self._own = _Description(name, root, traits, member.layout, 0.0)
        _add_field(namespace, "family", files)

    def _follow(self) -> None:
        self.wait()
        pause = _TICK_SECONDS
        while self._namespace and not self._client.is_closed:
            with contextlib.suppress(ValueError):
                self.report()
                if not self._client.is_connected():
                    pause = _TICK_SECONDS
                elif time.monotonic() >= self._refreshed_at + pause:
                    if self._lacks_files:
                        self._try_to_join()
                    else:
                        self.refresh()
                    pause = min(2 * pause, _LONGEST_PAUSE)
            time.sleep(_TICK_SECONDS)

    def _learn(self, own: _Description, other: _Description) -> None:
        if other.writer == own.writer or other.writer in self._known:
            return
        self._known.add(other.writer)
        writer = ForeignWriter(other.name, bytes.fromhex(other.identity), other.layout)
        writer.reader = own.name
        differing = sorted(dict(own.traits.items() ^ other.traits.items()))
        obstacle = (
            f"they differ in {', '.join(differing)}" if differing else own.layout.obstacle(other.layout)
        )
        if obstacle:
            writer.conclude(obstacle)
        self._writers.all.insert(0, writer)

    def _publish(self, own: _Description, key: bytes, is_replacing: bool) -> None:
        if is_replacing:
            self._client.remove([key])
        data = json.dumps(own._replace(published_at=time.time()), separators=(",", ":"))
        self._client.put([key], [zlib.compress(data.encode())])
        self._published_at = time.monotonic()


def check_setting(settings: Settings, is_deterministic: bool) -> None:
    """Raises `Unseen` for an engine that is to share only with its equals."""
    if is_deterministic:
        raise Unseen("it is in its deterministic mode")
    if settings.share == "exact":
        raise Unseen("its setting share is exact")


def has_equal(client: EngineClient, find_namespace: Callable[[], Namespace], files: str) -> bool:
    """Whether an engine with this one's exact identity has joined the family of these files."""
    # The engine may end, or close its client, at any time.
    with contextlib.suppress(Unseen, ValueError):
        root = find_namespace().identity.root().hex()
        return any(one and one.identity == root for one in _read(client, _slots(client, files)).values())
    return False


def _slots(client: EngineClient, files: str) -> list[bytes]:
    return [keys.derive(files.encode(), "writers", 1, client.tenants(None), slot) for slot in range(_SLOTS)]


def _read(client: EngineClient, slots: Sequence[bytes]) -> dict[int, _Description | None]:
    """By their slots. None stands for one that this release cannot read."""
    listed: dict[int, _Description | None] = {}
    for first in range(0, _SLOTS, _SLOTS_AT_ONCE):
        chains = [([key], ()) for key in slots[first : first + _SLOTS_AT_ONCE]]
        for slot, match in enumerate(client.find(chains, peek=True), first):
            for span in client.view([slots[slot]]) if match.chunks else ():
                data = bytearray(span.nbytes)
                client.read([span], [data])
                listed[slot] = _decode(data)
    return listed


def _add_field(namespace: Namespace, name: str, text: str) -> None:
    # The engine may close its client at any time.
    with contextlib.suppress(ValueError):
        namespace.add_field(name, text)


def _choose_slot(own: _Description, listed: Mapping[int, _Description | None]) -> int:
    """Two pods that take one slot at the same time hide each other, so each kind starts at another."""
    first = keys.derive(b"", own.writer)[0]
    slots = [(first + step) % _SLOTS for step in range(_SLOTS)]
    return min(slots, key=lambda slot: (slot in listed, getattr(listed.get(slot), "published_at", 0)))


def _decode(data: bytearray) -> _Description | None:
    with contextlib.suppress(ValueError, TypeError, IndexError, zlib.error):
        name, identity, traits, layout, published_at = json.loads(zlib.decompress(data))
        return _Description(name, identity, dict(traits), Layout.of_json(layout), float(published_at))
    return None
