"""The byte layer: chunks under 32-byte keys."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kvsidecar import _calibration, _core
from kvsidecar._core import Span, Transfer

if TYPE_CHECKING:
    from typing_extensions import Self

Buffer: TypeAlias = Any
"""Anything with the buffer protocol, a torch tensor, `PagedKV.blocks(...)`, or a list of those."""
Buffers: TypeAlias = Sequence[Buffer] | _core.Chunks
"""One for each chunk."""


class Group(NamedTuple):
    """Chunks that go with those of a chain, one key for each, of which a prefix may need only some."""

    keys: Sequence[bytes]
    last: int | None = None
    """A prefix needs only this many at its end: 1 for a recurrent state, and more for a sliding window."""
    period: int | None = None
    """A prefix needs only those after the last multiple of this many chunks, as in chunked attention."""

    def needed(self, prefix: int) -> range:
        """The chunks that a prefix of this many needs."""
        window = max(0, prefix - self.last) if self.last else 0
        period = prefix - prefix % self.period if self.period else 0
        return range(max(window, period), prefix)


class Asked(NamedTuple):
    """One chain of a match."""

    keys: Sequence[bytes]
    groups: Sequence[Group] = ()
    held: int = 0
    """The caller has this many leading chunks itself. They are not fetched, and a hit does not need them."""


class Match(NamedTuple):
    chunks: int
    """The longest prefix that can be served."""
    leading: int
    """How many leading chunks of the chain are cached, whatever the groups have."""
    shorter: list[int]
    """The shorter prefixes that the pool could serve too, in rising order. They are not pinned."""


class Fetched(NamedTuple):
    """The chunks of a hit that came from one tier."""

    tier: int
    is_local: bool
    chunks: int


def socket_path(socket: str | os.PathLike[str] | None) -> str:
    socket = socket or os.environ.get("KVSIDECAR_SOCKET", "").strip() or _core.DEFAULT_SOCKET
    path = os.fspath(socket).removeprefix("ipc://")
    # A relative path must not change its meaning when the client reconnects.
    return path if "://" in path else os.path.abspath(path)


class Client:
    """A connection to the sidecar. It is safe across threads and fork.

    While the sidecar is out of reach, one call waits for `timeout` seconds and later ones miss at once,
    until the client has found it again by itself. A `strict` client raises `Unavailable` instead of
    missing. Misuse always raises `ValueError` or `TypeError`.

    Each `tenant` has chunks of its own: a call finds only those that were stored with the same name.

    Args:
        socket: A path or an ipc:// URL. The default is $KVSIDECAR_SOCKET, else /dev/shm/kvsidecar.sock.
        model: The name under which `stats` and `clear` know the chunks that this client stores.
        populate: Whether to build the pool's page tables in the background. A client that only looks
            up has no use for them.
        cuda_device: A device through which to register the pool with CUDA now, for up to 5 minutes. Make
            such a client before capturing CUDA graphs, or after.
        copy_threads: The most threads that one call copies with. The default is the cores, up to 4.
    """

    _is_patient = True
    _default_tenant = ""
    # True for a subclass that puts the tenant in its keys. They are then stored and read exactly as given,
    # and `tenant` only says who is charged.
    _keys_name_tenant = False

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        strict: bool = False,
        timeout: float = 2.0,
        model: str = "",
        populate: bool = True,
        cuda_device: int | None = None,
        copy_threads: int | None = None,
    ) -> None:
        self._connection = _core.Connection(
            socket=socket_path(socket),
            strict=bool(strict),
            timeout=timeout,
            model=model,
            keys_name_tenant=self._keys_name_tenant,
            populate=bool(populate),
            copy_threads=copy_threads or min(4, len(os.sched_getaffinity(0))),
        )
        if cuda_device is not None:
            self._connection.register(cuda_device, promised_bytes=0, copies_spans=True)

    def put(
        self,
        keys: Sequence[bytes],
        buffers: Buffers,
        *,
        parent: bytes | None = None,
        anchors: Sequence[bytes] | None = None,
        part: int = 0,
        parts: int = 1,
        optional: bool = False,
        tenant: str | None = None,
    ) -> int:
        """Stores a chain of chunks, and returns how many leading ones are now cached.

        Those that are there already are not copied. `parent` is the key before `keys[0]`. A chunk that is
        split over ranks is a hit once each of its `parts` has been put.

        A group's chunks give `anchors` instead of a parent: for each, the chunk of the chain that it belongs
        to, and with which it leaves the pool.

        An `optional` put stops, with no copy, at a chunk that is worth less than what it would evict.

        The chunks are charged to `tenant`, and no call with another tenant or with none finds them.
        """
        fields = (optional, self._tenant(tenant))
        return self._connection.put(keys, buffers, parent, anchors, part, parts, fields)

    def lookup(
        self,
        keys: Sequence[bytes],
        *,
        pin: str | None = None,
        recompute_seconds: float | None = None,
        tenant: str | None = None,
    ) -> int:
        """Returns the length of the leading run that is cached, after bringing it into the pool.

        With `pin`, that run is not evicted until `unpin(pin)`, the next lookup with the same `pin`, or the
        end of the sidecar's --pin-ttl.

        `recompute_seconds` is what computing the whole chain would take. The lookup then waits for a tier for
        as long as loading is quicker, which can be not at all, or past the timeout if the sidecar is alive.

        The lookup counts in the statistics of `tenant`, who also makes room for what comes from a tier.
        """
        fields = (pin, recompute_seconds, self._is_patient, False, self._tenant(tenant))
        return self._connection.lookup(keys, fields)

    def match(
        self,
        keys: Sequence[bytes],
        groups: Sequence[Group],
        *,
        pin: str | None = None,
        recompute_seconds: float | None = None,
        tenant: str | None = None,
    ) -> Match:
        """Like `lookup`, for the longest prefix at whose end each group has what it needs."""
        chains = [Asked(keys, groups)]
        (match,) = self._match_any(chains, pin=pin, recompute_seconds=recompute_seconds, tenant=tenant)
        return match

    def _match_any(
        self,
        chains: Sequence[Asked | tuple[Sequence[bytes], Sequence[Group]]],
        *,
        pin: str | None = None,
        recompute_seconds: float | None = None,
        tenant: str | None = None,
        peek: bool = False,
    ) -> list[Match]:
        """A `match` for each of up to 8 chains, in one round trip, which counts as one lookup.

        The first chain is the caller's own, and the others are the same prompt under other keys. If the pool
        has all of the first, the tiers are asked only for longer ones. A `peek` pins nothing, and counts
        neither in statistics nor as a use.
        """
        return self._trace(chains, pin, recompute_seconds, tenant, peek)[0]

    def _trace(
        self,
        chains: Sequence[Asked | tuple[Sequence[bytes], Sequence[Group]]],
        pin: str | None,
        recompute_seconds: float | None,
        tenant: str | None,
        peek: bool,
    ) -> tuple[list[Match], list[Fetched]]:
        """The same, and what the tiers have supplied."""
        fields = (pin, recompute_seconds, self._is_patient, peek, self._tenant(tenant))
        asked = [Asked(*chain) for chain in chains]
        replies, fetched = self._connection.match_chains(asked, fields)
        matches = [
            Match(chunks, leading, shorter if chain.groups else list(range(1, chunks)))
            for chain, (chunks, leading, shorter) in zip(asked, replies, strict=True)
        ]
        return matches, list(map(Fetched._make, fetched))

    def unpin(self, pin: str) -> None:
        """Ends a pin, if there is one."""
        self._connection.unpin(pin)

    def keep(
        self,
        keys: Sequence[bytes],
        name: str,
        seconds: float | None = None,
        *,
        groups: Sequence[Group] = (),
        tenant: str | None = None,
    ) -> int:
        """Holds a chain in the pool under a name, and returns how many leading chunks are held now.

        Those that the pool lacks are held once they are put, or have come from a tier. A name takes any
        number of chains. It lasts until `release`, or else for at least `seconds`, and no call shortens it.
        """
        return self._connection.keep(name, Asked(keys, groups), seconds, self._tenant(tenant))

    def release(self, name: str, *, erase: bool = False, tenant: str | None = None) -> bool:
        """Ends a name of this model and tenant, and returns whether there was one.

        Its chunks can then be evicted. With `erase` they are removed, from the tiers too.
        """
        return self._connection.unkeep(name, self._tenant(tenant), erase)

    def get_into(
        self, keys: Sequence[bytes], buffers: Buffers, *, part: int = 0, tenant: str | None = None
    ) -> int:
        """Returns how many leading buffers were filled, each whole and right. The rest are undefined."""
        return self._connection.get_into(keys, buffers, part, self._tenant(tenant))

    def submit_put(
        self,
        keys: Sequence[bytes],
        buffers: Buffers,
        *,
        parent: bytes | None = None,
        anchors: Sequence[bytes] | None = None,
        part: int = 0,
        parts: int = 1,
        optional: bool = False,
        tenant: str | None = None,
        after: Any = None,
    ) -> Transfer:
        """Starts a `put`, and does not wait. Puts run in the order in which they were submitted.

        The buffers are read after `after`, a `torch.cuda.Event` that has been recorded, or else after the
        work that is now on the current stream. Do not change them until the transfer is done.
        """
        fields = (optional, self._tenant(tenant))
        return self._connection.submit_put(keys, buffers, parent, anchors, part, parts, fields, after)

    def submit_get(
        self,
        keys: Sequence[bytes],
        buffers: Buffers,
        *,
        part: int = 0,
        tenant: str | None = None,
        after: Any = None,
    ) -> Transfer:
        """Starts a `get_into`, as `submit_put` does a `put`. It does not wait for puts that are under way."""
        return self._connection.submit_get(keys, buffers, part, self._tenant(tenant), after)

    def calibrate(self, buffers: Buffers, *, method: str | None = None) -> bool:
        """Tries each way to copy on these device buffers, and keeps the cheapest that gives the right bytes.

        Nothing else may use the buffers meanwhile, and they get their contents back. `method` allows only
        "kernel", "batch" or "single". If none is right it returns False, and the device's copies all miss.
        """
        return _calibration.choose(self._connection, buffers, method)

    def pause_registration(self) -> None:
        """Call it before capturing CUDA graphs. No more of the pool is registered until bytes next move."""
        self._connection.pause_registration()

    def view(
        self, keys: Sequence[bytes], *, part: int = 0, writable: bool = False, tenant: str | None = None
    ) -> list[Span]:
        """Lends the leading cached chunks without a copy. Each stays until its last reference is gone.

        `writable` is for consumers that reject read-only memory, as torch does. Never write to a view.
        """
        return self._connection.view(keys, part, writable, self._tenant(tenant))

    def read(self, spans: Sequence[Span], buffers: Buffers, *, offset: int = 0) -> None:
        """Fills each buffer from its span, starting `offset` bytes in. It works without the sidecar."""
        self._connection.read(spans, buffers, offset)

    def reserve(self, sizes: Sequence[int], *, tenant: str | None = None) -> list[Span]:
        """Lends contiguous memory to fill and `commit`, for as many leading sizes as there is room for.

        A size past 1 GiB raises `ValueError`, since no contiguous span is larger.
        """
        return self._connection.reserve(sizes, self._tenant(tenant))

    def commit(
        self,
        keys: Sequence[bytes],
        spans: Sequence[Span],
        *,
        parent: bytes | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> int:
        """Like `put` for reserved spans, with no copy. They become views: do not write to them again.

        The chunks belong to the tenant that the spans were reserved for.
        """
        return self._connection.commit(keys, spans, parent, part, parts)

    def remove(self, keys: Sequence[bytes], *, tenant: str | None = None) -> int:
        """Removes these chunks, from the tiers too, and returns how many of them the pool had."""
        return self._connection.remove(keys, self._tenant(tenant))

    def clear(self, model: str | None = None) -> int:
        """Removes every chunk, or one model's, and returns how many."""
        return self._connection.clear(model)

    def flush(self, timeout: float = 30.0) -> bool:
        """Waits until everything put so far has reached every tier, and returns whether it has.

        It is False if the time runs out, or if any chunk was dropped on its way to a tier since this
        client's last flush (or else its first put), whoever put that chunk.
        """
        return self._connection.flush(timeout)

    def stats(self) -> dict[str, Any]:
        """What `kvsidecar stats --json` prints, or an empty dict if the sidecar is out of reach."""
        stats: dict[str, Any] = json.loads(self._connection.stats() or "{}")
        return stats

    def close(self) -> None:
        self._connection.close()

    def _tenant(self, tenant: str | None) -> str:
        return self._default_tenant if tenant is None else tenant

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
