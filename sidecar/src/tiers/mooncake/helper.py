"""The process that talks to Mooncake for the sidecar, since its wheel has only a Python API.

Stdout is a socket to the sidecar. A frame is two little-endian 32-bit lengths, a JSON object, and bytes. The
first holds the settings; each later one is a call, answered under its id. Id 0 reports on the start. Stdin is
never read: it is the lock that keeps the pages lent to this process from being reused while it lives.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import importlib
import itertools
import json
import mmap
import os
import signal
import socket
import struct
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

HEADER = 4096
PIECE = 1 << 30
# Each buffer is a transfer of its own, and Mooncake stalls for a minute when too many are queued.
MOST_BUFFERS = 1024
# From this size a read gains more by not spinning than it loses to a call on the master. Below it, a copy
# costs less than a second transfer for the header.
LARGE = 1 << 20
# No call reads more bytes of small objects, with their headers.
SMALL_READ = 33 << 20
# The sidecar's staging file is registered this far ahead of its use.
STAGING_STEP = 32 << 20
POLL_NANOSECONDS = 200_000
NICENESS = 10
# Mooncake makes as many replicas as it can, each on a segment of its own, and tries this many segments.
MOST_REPLICAS = 100
SPARE = "/spare"
# How often a kept note is copied to segments that lack it, and how often after one has had no room.
SPREAD_SECONDS, CROWDED_SPREAD_SECONDS = 5, 60
MADV_POPULATE_WRITE, PR_SET_TIMERSLACK = 23, 29

FULL, NOT_READY, NOT_FOUND, TRANSFER_FAILED = -200, -703, -704, -800
NO_MASTER = (-900, -901)
# What a write meets when another client takes its key over.
OTHER_WRITER = (-601, -700, NOT_READY, NOT_FOUND, -705, -714)

Json = dict[str, Any]
Buffers = list[tuple[int, int]]

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class UnreachableError(Exception):
    pass


class RefusedError(Exception):
    pass


class ThrottledError(Exception):
    pass


def answered(codes: list[int]) -> list[int]:
    if lost := [code for code in codes if code in NO_MASTER]:
        raise UnreachableError(f"Mooncake's master does not answer (error {lost[0]})")
    return codes


def note_error(code: int) -> Exception:
    """The master soon drops a dead holder, and another writer soon ends, so those are worth another try."""
    kind = ThrottledError if code in (0, TRANSFER_FAILED) or code in OTHER_WRITER else RefusedError
    return kind(f"Mooncake has not kept a note (error {code})")


def register(store: Any, address: int, size: int) -> None:
    if code := store.register_buffer(address, size):
        raise UnreachableError(f"Mooncake cannot register {size} bytes (error {code}): check `ulimit -l`")


class Pool:
    """Registering pins memory under RDMA, so each part is registered once, after it has got its memory."""

    def __init__(self, store: Any, path: str | int, offset: int, size: int) -> None:
        self.store, self.ends, self.populated, self.lock = store, [0], 0, threading.Lock()
        self.size = size
        with open(path, "r+b", buffering=0) as file:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self.start: int = libc.mmap(None, size, access, mmap.MAP_SHARED, file.fileno(), offset)
        if self.start == -1:
            raise UnreachableError(f"cannot map {path!r}: {os.strerror(ctypes.get_errno())}")

    def cover(self, ready: int) -> None:
        while self.ends[-1] < ready:
            with self.lock:
                if (size := min(PIECE, ready - self.ends[-1])) > 0:
                    register(self.store, self.start + self.ends[-1], size)
                    self.ends.append(self.ends[-1] + size)

    def populate(self, ready: int) -> None:
        """Faults would halve the speed of the first transfer to each page. Steps keep others from waiting."""
        while (size := min(16 << 20, ready - self.populated)) > 0:
            libc.madvise(self.start + self.populated, size, MADV_POPULATE_WRITE)
            self.populated += size

    def buffers(self, extents: list[list[int]], ready: int) -> Buffers:
        """No buffer may span two registrations."""
        buffers = []
        for offset, length in extents:
            if offset + length > self.ends[-1]:
                self.cover(ready)
            cuts = [offset, *(end for end in self.ends if offset < end < offset + length), offset + length]
            buffers += [(self.start + start, end - start) for start, end in itertools.pairwise(cuts)]
        return buffers


def gather(address: int, buffers: Buffers) -> None:
    for source, size in buffers:
        ctypes.memmove(address, source, size)
        address += size


def scatter(address: int, buffers: Buffers) -> None:
    for target, size in buffers:
        ctypes.memmove(target, address, size)
        address += size


def leading(buffers: Buffers, count: int) -> Buffers:
    """Their first `count` bytes."""
    result = []
    for address, size in buffers:
        if count > 0:
            result.append((address, min(size, count)))
        count -= size
    return result


def total(buffers: Buffers) -> int:
    return sum(size for _, size in buffers)


class Client:
    """Each public method is a call. Any number may run at once."""

    def __init__(self, module: Any, store: Any, pool: Json | None, may_write: bool) -> None:
        self.module, self.store, self.may_write = module, store, may_write
        if pool:
            self.pool = Pool(store, pool["path"], pool["offset"], pool["size"])
            self.pool.cover(pool["ready"])
        self.staging: Pool | None = None
        self.staging_lock = threading.Lock()
        self.is_proven = False
        self.local = threading.local()
        self.sessions: collections.Counter[str] = collections.Counter()
        self.session_lock = threading.Lock()
        self.spreaders: dict[str, threading.Thread] = {}
        self.note_lock = threading.Lock()

    def grow(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        self.pool.cover(call["ready"])
        self.pool.populate(call["ready"])
        return [], b""

    def ping(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        self._exist(["kvsidecar/probe"])
        return [], b""

    def probe(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        """A master answers even when the store has no memory, so at first, and after trouble, this writes."""
        self.ping(call, b"")
        if not self.is_proven:
            name = f"kvsidecar/probe/{uuid.uuid4().hex}"
            (code,) = answered(self.store.batch_put_from([name], [self._headers()], [1]))
            self.store.batch_remove([name], True)
            if code == FULL:
                raise UnreachableError(
                    "the store has no free memory: set global_segment_size, or start a mooncake_client"
                )
            if code:
                raise UnreachableError(f"the master answers, but a write to the store fails (error {code})")
            self.is_proven = True
        return [], b""

    def contains(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        return self._exist(call["names"]), b""

    def find(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        """The lengths and bytes of the leading objects' headers."""
        names = call["names"]
        names = names[: [*(code == 1 for code in self._exist(names)), False].index(False)]
        if not names:
            return [], b""
        addresses = [self._headers() + index * HEADER for index in range(len(names))]
        with self._session(names):
            sizes, offsets = [[HEADER]] * len(names), [[0]] * len(names)
            codes = self.store.batch_get_into_multi_buffer_ranges(
                names, [[address] for address in addresses], sizes, offsets
            )
        headers: list[bytes] = []
        for name, address, code in zip(names, addresses, codes, strict=True):
            if code == TRANSFER_FAILED and not headers:
                raise RefusedError(
                    "the master lists an object, but its holder does not deliver it (error -800)"
                )
            if code == TRANSFER_FAILED:
                break
            header = ctypes.string_at(address, HEADER) if code == HEADER else self._header_of_whole(name)
            if header is None:
                break
            headers.append(header)
        return [len(header) for header in headers], b"".join(headers)

    def read(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        """The headers, and for each object its length if it arrived, 0 if absent, -1 if it is too long."""
        names, objects = call["names"], self._objects(call)
        if sum(map(total, objects)) < LARGE * len(objects):
            codes = self._read_small(names, objects)
        else:
            codes = self._read_large(names, objects)
        arrivals = []
        for name, buffers, code in zip(names, objects, answered(codes), strict=True):
            if code > 0:
                arrivals.append(code)
            elif code in (NOT_FOUND, NOT_READY) or (size := answered([self.store.get_size(name)])[0]) < 0:
                arrivals.append(0)
            elif size > total(buffers):
                arrivals.append(-1)
            elif arrivals:
                arrivals.append(0)
            else:
                raise RefusedError(f"the master lists an object, but it cannot be read (error {code})")
        return arrivals, ctypes.string_at(self._headers(), len(names) * HEADER)

    def write(self, call: Json, headers: bytes) -> tuple[list[int], bytes]:
        """A put reports success and does nothing if its key exists, even as what a dead writer left."""
        ctypes.memmove(self._headers(), headers, len(headers))
        left = dict(zip(call["names"], self._objects(call), strict=True))
        placement = self.module.ReplicateConfig()
        placement.preferred_segment = call["segment"]
        answered(self.store.batch_remove(list(left), True))
        # The pauses let a full store evict, and another writer of the same key finish.
        for pause in (0, 0.02, 0.05, 0.1, 0.2):
            time.sleep(pause)
            names, objects = list(left), list(left.values())
            if pause < 0.1 and sum(map(len, objects)) <= MOST_BUFFERS:
                codes = self.store.batch_put_from_multi_buffers(names, *self._columns(objects), placement)
            else:
                codes = [self._replace_staged(name, buffers, placement) for name, buffers in left.items()]
            if TRANSFER_FAILED in answered(codes):
                self.is_proven = False
                raise UnreachableError("a holder of the store's memory does not take writes (error -800)")
            left = {
                name: left[name] for name, code in zip(names, self._exist(names), strict=True) if code != 1
            }
            if not left:
                return [], b""
        if FULL in codes:
            self.is_proven = False
            self.probe(call, b"")
            raise RefusedError("the store is full of objects that were read too recently to be evicted")
        raise RefusedError(f"Mooncake has not kept an object (error {min(codes)})")

    def remove(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        codes = answered(self.store.batch_remove(call["names"], True))
        if failed := [code for code in codes if code not in (0, NOT_FOUND)]:
            raise RefusedError(f"Mooncake has not removed an object (error {failed[0]})")
        return [], b""

    def get_note(self, call: Json, _: bytes) -> tuple[list[int], bytes]:
        """Its bytes, or else how many replicas are listed but cannot be read. A write under way is one."""
        name = call["name"] + (SPARE if call["is_spare"] else "")
        (size,) = answered([self.store.get_size(name)])
        if not 0 < size <= call["most_bytes"]:
            return [int(size == NOT_READY)], b""
        if not (note := self._whole(name, call["most_bytes"])):
            return [len(self._segments_of(name))], b""
        if self.may_write and call["name"] not in self.spreaders and self._is_kept(call["name"]):
            self._start_spreading(call["name"])
        return [], note

    def set_note(self, call: Json, note: bytes) -> tuple[list[int], bytes]:
        if code := self._replace_note(call["name"], note, self.module.ReplicateConfig()):
            raise RefusedError(f"Mooncake has not kept a note (error {code})")
        return [], b""

    def keep_note(self, call: Json, note: bytes) -> tuple[list[int], bytes]:
        segments = self._segments()
        with self._turn_to_write(call["name"]):
            self._write_copies(call["name"], note, len(segments))
        return [], b""

    @contextlib.contextmanager
    def _turn_to_write(self, name: str) -> Iterator[None]:
        """Two writers at once could remove both copies, so each holds an unfinished put as a lock.

        The master hands a dead writer's put to the next after 30 s.
        """
        lock = [name + "/lock"]
        with self.note_lock:
            if code := answered(self.store.batch_put_session_start(lock, [1]))[0]:
                raise note_error(code)
            try:
                yield
            finally:
                self.store.batch_put_session_revoke(lock)

    def _write_copies(self, name: str, note: bytes, replicas: int) -> None:
        """One copy stays readable throughout: if only one is, the other is replaced first."""
        placement = self.module.ReplicateConfig()
        placement.replica_num, placement.with_hard_pin = replicas, True
        for copy in (name + SPARE, name) if self._segments_of(name) else (name, name + SPARE):
            # The pauses let a full store evict.
            for pause in (0, 0.05, 0.1, 0.2):
                time.sleep(pause)
                if (code := self._replace_note(copy, note, placement)) != FULL:
                    break
            if code:
                raise note_error(code)

    def _is_kept(self, name: str) -> bool:
        return self._exist([name + SPARE]) == [1] or len(self._segments_of(name)) > 1

    def _start_spreading(self, name: str) -> None:
        def run() -> None:
            os.nice(NICENESS)
            while True:
                pause = SPREAD_SECONDS
                # Calls report the same troubles, and the next turn tries again.
                with contextlib.suppress(UnreachableError, RefusedError, ThrottledError):
                    pause = SPREAD_SECONDS if self._spread(name) else CROWDED_SPREAD_SECONDS
                time.sleep(pause)

        thread = threading.Thread(target=run, daemon=True)
        if self.spreaders.setdefault(name, thread) is thread:
            thread.start()

    def _spread(self, name: str) -> bool:
        """Brings a kept note to the segments that lack a copy. Returns whether each had room."""
        segments = self._segments()

        def is_everywhere() -> bool:
            return segments <= self._segments_of(name) & self._segments_of(name + SPARE)

        if is_everywhere():
            return True
        with self._turn_to_write(name):
            if not (note := self._whole(name, sys.maxsize) or self._whole(name + SPARE, sys.maxsize)):
                return True
            self._write_copies(name, note, len(segments))
            return is_everywhere()

    def _segments(self) -> set[str]:
        """Mooncake does not list its segments, so this writes a byte to each and looks where it went."""
        name = f"kvsidecar/probe/{uuid.uuid4().hex}"
        placement = self.module.ReplicateConfig()
        placement.replica_num = MOST_REPLICAS
        (code,) = answered(self.store.batch_put_from([name], [self._headers()], [1], placement))
        segments = self._segments_of(name)
        self.store.batch_remove([name], True)
        if not segments:
            raise note_error(code)
        return segments

    def _segments_of(self, name: str) -> set[str]:
        return {buffer.transport_endpoint for buffer in self._replicas([name])[0]}

    def _replace_note(self, name: str, note: bytes, placement: Any) -> int:
        """Without the removal, an upsert would keep the old segments, or hold their memory for minutes."""
        memory = ctypes.create_string_buffer(note, len(note))
        answered(self.store.batch_remove([name], True))
        return self._replace_staged(name, [(ctypes.addressof(memory), len(note))], placement)

    def _exist(self, names: list[str]) -> list[int]:
        return answered(self.store.batch_is_exist(names))

    def _headers(self) -> int:
        """This thread's room for the headers of one call."""
        return self._own_memory("headers", 512 * HEADER)

    def _own_memory(self, name: str, size: int) -> int:
        """The address of registered memory that this thread keeps."""
        if not hasattr(self.local, name):
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            register(self.store, address, size)
            setattr(self.local, name, (memory, address))
        return int(getattr(self.local, name)[1])

    def _objects(self, call: Json) -> list[Buffers]:
        """An object's body is in the pool, or in the file in which the sidecar has encoded it."""
        objects, headers = [], self._headers()
        for index, (is_staged, extents) in enumerate(call["bodies"]):
            if is_staged:
                ((offset, length),) = extents
                staging = self._staging_file(*call["staging"])
                body = staging.buffers(extents, min(staging.size, offset + length + STAGING_STEP))
            else:
                body = self.pool.buffers(extents, call["ready"])
            objects.append([(headers + index * HEADER, HEADER), *body])
        return objects

    def _staging_file(self, descriptor: int, size: int) -> Pool:
        with self.staging_lock:
            self.staging = self.staging or Pool(self.store, descriptor, 0, size)
            return self.staging

    @staticmethod
    def _columns(objects: list[Buffers]) -> list[list[list[int]]]:
        return [[[buffer[column] for buffer in buffers] for buffers in objects] for column in (0, 1)]

    @contextlib.contextmanager
    def _session(self, names: list[str]) -> Iterator[None]:
        """Mooncake keeps one session for each key, so the last call that uses it ends it."""
        with self.session_lock:
            self.sessions.update(names)
        try:
            answered(self.store.batch_get_session_start(names))
            yield
        finally:
            with self.session_lock:
                self.sessions -= collections.Counter(names)
                self.store.batch_get_session_end([name for name in names if name not in self.sessions])

    @contextlib.contextmanager
    def _staging(self, size: int) -> Iterator[int]:
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            register(self.store, address, size)
            try:
                yield address
            finally:
                self.store.unregister_buffer(address)

    def _header_of_whole(self, name: str) -> bytes | None:
        """A range cannot be read from an object that is on disk, or shorter than the range."""
        whole = self._whole(name, sys.maxsize)
        return whole and whole[:HEADER]

    def _whole(self, name: str, most_bytes: int) -> bytes | None:
        (size,) = answered([self.store.get_size(name)])
        if not 0 < size <= most_bytes:
            return None
        with self._staging(size) as address:
            (code,) = answered(self.store.batch_get_into([name], [address], [size]))
            return ctypes.string_at(address, size) if code == size else None

    def _replicas(self, names: list[str]) -> list[list[Any]]:
        """The buffers of each object's finished replicas in memory."""
        found = self.store.batch_get_replica_desc(names)
        replicas = ([it for it in found.get(name, []) if it.is_memory_replica()] for name in names)
        return [[it.get_memory_descriptor().buffer_descriptor for it in each] for each in replicas]

    def _sizes_in_memory(self, names: list[str]) -> list[int | None]:
        return [each[0].size if each else None for each in self._replicas(names)]

    def _read_small(self, names: list[str], objects: list[Buffers]) -> list[int]:
        """A read into one buffer is also the only kind that need not know the object's length."""
        sizes = [total(buffers) for buffers in objects]
        start = self._own_memory("small", SMALL_READ)
        *addresses, end = itertools.accumulate(sizes, initial=start)
        assert end <= start + SMALL_READ
        codes: list[int] = self.store.batch_get_into(names, addresses, sizes)
        for address, buffers, code in zip(addresses, objects, codes, strict=True):
            scatter(address, leading(buffers, code))
        return codes

    def _read_large(self, names: list[str], objects: list[Buffers]) -> list[int]:
        """Those that are in a holder's memory go straight to their buffers, unless these are too many."""
        stored = zip(names, objects, self._sizes_in_memory(names), strict=True)
        direct = {name: leading(room, size) for name, room, size in stored if size and size <= total(room)}
        if sum(map(len, direct.values())) > MOST_BUFFERS:
            direct = {}
        codes = {}
        if direct:
            codes = dict(zip(direct, self._read_ranges(list(direct), list(direct.values())), strict=True))
        if others := {name: room for name, room in zip(names, objects, strict=True) if name not in direct}:
            for (name, room), exists in zip(others.items(), self._exist(list(others)), strict=True):
                codes[name] = self._read_staged(name, room) if exists == 1 else NOT_FOUND
        return [codes[name] for name in names]

    def _read_ranges(self, names: list[str], objects: list[Buffers]) -> list[int]:
        """This form sleeps while it waits, where the others spin, but asks the master once for each key."""
        libc.prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(POLL_NANOSECONDS))
        addresses, keys, sources, sizes = [], [], [], []
        for name, buffers in zip(names, objects, strict=True):
            offset = 0
            for address, size in buffers:
                addresses.append(address)
                keys.append([name])
                sources.append([[offset]])
                sizes.append([[size]])
                offset += size
        results = iter(self.store.get_into_ranges(addresses, keys, [[[0]]] * len(keys), sources, sizes))
        codes = ([next(results)[0][0] for _ in buffers] for buffers in objects)
        return [sum(each) if min(each) >= 0 else min(each) for each in codes]

    def _read_staged(self, name: str, buffers: Buffers) -> int:
        with self._staging(total(buffers)) as address:
            (code,) = answered(self.store.batch_get_into([name], [address], [total(buffers)]))
            scatter(address, leading(buffers, code))
            return code

    def _replace_staged(self, name: str, buffers: Buffers, placement: Any) -> int:
        """Only an upsert takes a key from its writer, and it needs one contiguous buffer."""
        with self._staging(total(buffers)) as address:
            gather(address, buffers)
            return answered(self.store.batch_upsert_from([name], [address], [total(buffers)], placement))[0]


class Link:
    def __init__(self) -> None:
        self.socket, self.lock = socket.socket(fileno=os.dup(1)), threading.Lock()
        self.input = self.socket.makefile("rb")
        os.dup2(2, 1)

    def receive(self) -> tuple[Json, bytes]:
        text_bytes, data_bytes = struct.unpack("<II", self.input.read(8))
        return json.loads(self.input.read(text_bytes)), self.input.read(data_bytes)

    def send(self, message: Json, data: bytes = b"") -> None:
        text = json.dumps(message).encode()
        with self.lock, contextlib.suppress(OSError):
            self.socket.sendall(struct.pack("<II", len(text), len(data)) + text + data)


def load() -> Any:
    advice = "install mooncake-transfer-engine 0.3.13 or later, or name another interpreter with ?python="
    try:
        module = importlib.import_module("mooncake.store")
    except ImportError as error:
        raise UnreachableError(f"Python cannot import Mooncake ({error}): {advice}") from None
    if not hasattr(module.MooncakeDistributedStore, "batch_get_session_start"):
        raise UnreachableError(f"this Mooncake is too old: {advice}")
    return module


def wait_for_master(link: Link, master: str) -> str:
    """Returns our address on the way to it. Mooncake's own retries would notice its return much later."""
    host, _, port = master.rpartition(":")
    if "://" in master:
        return socket.gethostbyname(socket.gethostname())
    while True:
        try:
            with socket.create_connection((host.strip("[]"), int(port)), timeout=1) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            link.send({"id": 0, "unreachable": f"cannot connect to Mooncake's master: {error}"})
            time.sleep(0.2)


class Helper:
    def __init__(self) -> None:
        self.link = Link()
        self.store: Any = None

    def start(self, settings: Json) -> None:
        try:
            module = load()
            address = wait_for_master(self.link, settings["master_server_address"])
            store = module.MooncakeDistributedStore()
            names = "metadata_server global_segment_size local_buffer_size protocol device_name"
            arguments = [settings[name] for name in [*names.split(), "master_server_address"]]
            if code := store.setup(
                settings["local_hostname"] or address, *arguments, tenant_id=settings["tenant_id"]
            ):
                raise UnreachableError(
                    f"Mooncake's client cannot start (error {code}): check the master, metadata_server, "
                    "protocol and device_name; --log-level debug shows Mooncake's log"
                )
            self.store, self.client = store, Client(module, store, settings["pool"], settings["may_write"])
            self.link.send({"id": 0, "segment": store.get_hostname()})
        except Exception as error:
            self.link.send({"id": 0, "unreachable": str(error)})
            os._exit(1)

    def answer(self, call: Json, data: bytes) -> None:
        try:
            values, data = getattr(self.client, call["call"])(call, data)
            self.link.send({"id": call["id"], "values": values}, data)
        except UnreachableError as error:
            self.link.send({"id": call["id"], "unreachable": str(error)})
        except ThrottledError as error:
            self.link.send({"id": call["id"], "throttled": str(error)})
        except Exception as error:
            reason = str(error) if isinstance(error, RefusedError) else repr(error)
            self.link.send({"id": call["id"], "refused": reason})

    def run(self) -> None:
        """This thread never waits for Mooncake, so it sees at once when the sidecar has gone."""
        settings, _ = self.link.receive()
        threading.Thread(target=self.start, args=[settings]).start()
        # The sidecar bounds the calls that are out, and threads are made only as needed.
        urgent = concurrent.futures.ThreadPoolExecutor(64)
        # Mooncake spins while it waits for a transfer, taking the CPU from the threads that do the work.
        polite = concurrent.futures.ThreadPoolExecutor(64, initializer=os.nice, initargs=(NICENESS,))
        try:
            while True:
                call, data = self.link.receive()
                threads = polite if call["call"] in ("find", "read", "write") else urgent
                threads.submit(self.answer, call, data)
        finally:
            signal.alarm(2)
            if self.store and settings["global_segment_size"]:
                # Or else the master would list the segment's objects until it misses our heartbeats.
                self.store.close()
            os._exit(0)


if __name__ == "__main__":
    # A signal to the whole process group must leave the sidecar its helper for the drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Helper().run()
