"""An engine module's connection to the sidecar, with the guard and the threads that go with it."""

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvsidecar import Client, Group, Match, Span, Unavailable, _core
from kvsidecar.client import Asked, Buffers, Fetched
from kvsidecar.engines._layer.guard import Guard
from kvsidecar.engines._layer.lane import Lane
from kvsidecar.engines._layer.prefill import PrefillRate
from kvsidecar.engines._layer.release import Release
from kvsidecar.engines._layer.settings import Settings

logger = logging.getLogger("kvsidecar")


class Track(NamedTuple):
    """Some of a prompt's chunks under one writer's keys."""

    keys: Sequence[bytes]
    groups: Sequence[Group]
    first_token: int
    chunk_tokens: int

    def tokens(self, start: int, stop: int) -> range:
        """Those of some of its chunks."""
        return range(
            self.first_token + start * self.chunk_tokens, self.first_token + stop * self.chunk_tokens
        )


class Leg(NamedTuple):
    """A stretch of a hit, which one track has."""

    track: int
    tokens: range


class Course(NamedTuple):
    """A hit that several tracks make up."""

    legs: list[Leg]
    leading: int
    """How many leading chunks of the first track have their tokens stored, under any track's keys."""
    fetched: list[Fetched]


class Account(NamedTuple):
    """What an engine knows of a request once its first token is out."""

    id: str
    pins: list[str]
    """Those of its lookups."""
    tenant: str | None
    prompt_tokens: int
    engine_tokens: int
    loaded_tokens: int
    tier_tokens: list[int]
    """How many of the loaded ones each tier had to supply."""
    reason: str | None
    """Why the rest was computed, unless it is the lookup that knows."""
    seconds: tuple[float, float, float, float]
    """Waiting, looking up, loading and computing."""
    seconds_per_token: float | None


class EngineClient(Client):
    """A client for one model. `options` are those of `Client`.

    One that looks up on its engine's own thread is not `patient`: it never waits for a tier past the timeout.
    """

    _keys_name_tenant = True

    def __init__(self, model: str, settings: Settings, patient: bool = True, **options: Any) -> None:
        self._is_patient = patient
        self.prefill = PrefillRate()
        self.model = label(model)
        super().__init__(settings.socket, model=self.model, timeout=settings.timeout, **options)
        self._default_tenant = settings.tenant or ""
        self._connection.check_tenant(self._default_tenant)
        self.served_name = ""
        """What the engine's users call the model. Set it before making a `Namespace`."""
        self.guard = Guard(lambda: self._tally(errors=1))
        self.timeout = settings.timeout
        self._copy_method = settings.copy_method
        self._lanes: list[Lane] = []
        self.namespace: object = None
        """The one that was made last."""
        self.is_closed = False

    def announce(self, module: str, release: Release) -> None:
        """Logs the module's start-up line. It first waits for the sidecar, up to the timeout."""
        _show_log()
        release.warn_if_untested()
        socket = self._connection.socket
        role = f"as the model {self.model!r}" if self.model else "for each model that it is asked about"
        try:
            pool, size = self._connection.pool()
        except Unavailable as reason:
            message = "%s is not connected to the sidecar on %r (%s). Once that is there, it caches %s"
            logger.warning(message, module, socket, reason, role)
        else:
            message = "%s is connected to the sidecar on %r, and caches in the pool %r (%.4g GiB) %s"
            logger.info(message, module, socket, pool, size / 2**30, role)

    def register(self, device: int, promised_bytes: int = 0) -> None:
        """In the place of `cuda_device`, for a module that makes no device copies but this client's.

        `promised_bytes` is what the engine will come to use of the device's free memory.
        """
        _show_log()
        self._connection.register(device, promised_bytes, copies_spans=False)

    def choose_copy_method(self, sample: Buffers) -> bool:
        """Call it at start-up, with some chunks of the engine's cache. False if nothing can be cached."""
        _show_log()
        return self.calibrate(sample, method=self._copy_method)

    def lane(self, name: str, threads: int = 1) -> Lane:
        """It is closed with the client. Lanes close in the order in which they were made."""
        lane = Lane(name, self.guard, threads)
        self._lanes.append(lane)
        return lane

    def is_connected(self) -> bool:
        return self._connection.is_connected()

    def tenants(self, named: str | None) -> list[str]:
        """Whose a request is: the engine's tenant, and within that the one that the request names."""
        self._connection.check_tenant(named or "")
        return list(dict.fromkeys(filter(None, [self._default_tenant, named])))

    def find(
        self,
        chains: Sequence[Asked | tuple[Sequence[bytes], Sequence[Group]]],
        pin: str | None = None,
        recompute_seconds: float | None = None,
        tenant: str | None = None,
        peek: bool = False,
    ) -> list[Match]:
        """Matches a prompt's chains and their groups in one round trip, the engine's own chain first.

        A `peek` pins nothing, and counts neither in statistics nor as a use.
        """
        return self._match_any(chains, pin=pin, recompute_seconds=recompute_seconds, tenant=tenant, peek=peek)

    def trace(
        self, chains: Sequence[Asked], pin: str | None, recompute_seconds: float | None, tenant: str | None
    ) -> tuple[list[Match], list[Fetched]]:
        """Like `find`, and what the tiers have supplied. Without a pin it is a peek."""
        return self._trace(chains, pin, recompute_seconds, tenant, peek=pin is None)

    def relay(
        self,
        tracks: Sequence[Track],
        pin: str | None = None,
        recompute_seconds: float | None = None,
        tenant: str | None = None,
        peek: bool = False,
        held: int = 0,
    ) -> Course:
        """Like `find`, but any track may go on where another ends. The hit begins with the first track.

        The caller holds so many of that track's chunks, and the legs may leave those out.
        """
        fields = (pin, recompute_seconds, self._is_patient, peek, self._tenant(tenant))
        chains = [Asked(track.keys, track.groups) for track in tracks]
        chains[:1] = [own._replace(held=held) for own in chains[:1]]
        found, leading, fetched = self._connection.relay(chains, [track[2:] for track in tracks], fields)
        legs = [Leg(track, tracks[track].tokens(start, stop)) for track, start, stop in found]
        return Course(legs, leading, list(map(Fetched._make, fetched)))

    def view_all(self, keys: Sequence[bytes], part: int) -> _core.Views:
        """Like `view`, with one object for all the chunks."""
        return self._connection.view_all(keys, part, self._tenant(None))

    def read_all(self, views: _core.Views, buffers: _core.Chunks, offset: int) -> None:
        """Like `read`, for those."""
        self._connection.read_all(views, buffers, offset)

    def view_each(self, keys: Sequence[bytes], tenant: str | None) -> list[tuple[int, Span]]:
        """Lends every cached chunk, even after a gap, each with its place among the keys."""
        return self._connection.view_each(keys, self._tenant(tenant))

    def hint(self, key: bytes, outlook: str | None, session: str | None) -> None:
        """Tells eviction how the request that last used this key has ended, and whose it was."""
        digest = session and hashlib.sha256(session.encode("utf-8", "surrogatepass")).digest()
        self._connection.hint(key, outlook, int.from_bytes(digest[:8], "big") if digest else None)

    def count_loaded(self, tokens: int) -> None:
        """Only tokens that the engine did not have to compute count as hits. It never waits."""
        if tokens:
            self._tally(loaded_tokens=tokens)

    def account(self, account: Account) -> None:
        """It never waits."""
        if not self.is_closed:
            id = account.id.encode("utf-8", "replace").decode()
            self._connection.account(account._replace(id=id, tenant=self._tenant(account.tenant)))

    def count_audit(self, is_mismatch: bool) -> None:
        """It never waits."""
        self._tally(audits=1, mismatches=int(is_mismatch))

    def clear_model(self) -> int:
        """Removes this model's chunks, and returns how many."""
        return self.clear(self.model)

    def close(self) -> None:
        self.is_closed = True
        for lane in self._lanes:
            lane.close()
        super().close()

    def _tenant(self, tenant: str | None) -> str:
        """A request cannot leave its engine's tenant, or that tenant's quota, by naming another."""
        return self._default_tenant or tenant or ""

    def _tally(self, loaded_tokens: int = 0, errors: int = 0, audits: int = 0, mismatches: int = 0) -> None:
        # An engine may still call a module that it has closed.
        with contextlib.suppress(ValueError):
            self._connection.tally(loaded_tokens, errors, audits, mismatches)


def pin_name(request_id: str) -> str:
    """A request's id comes from the engine's user, and can be longer than the sidecar allows."""
    return hashlib.sha256(request_id.encode("utf-8", "surrogatepass")).hexdigest()


def label(model: str) -> str:
    """A model's name, shortened if it is past the sidecar's limit."""
    encoded = model.encode("utf-8", "replace")
    if len(encoded) <= _core.MODEL_NAME_BYTES:
        return encoded.decode()
    return f"{hashlib.sha256(encoded).hexdigest()[:16]}…{encoded[-400:].decode(errors='ignore')}"


def _show_log() -> None:
    """Engines set up their own loggers only, which would leave ours with nothing below a warning."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [kvsidecar] %(message)s"))
        logger.addHandler(handler)
