"""A relay on loopback that puts a server far away: it adds delay, caps the bandwidth, and holds requests.

Connections share the bandwidth evenly, and a new one costs a round trip. Nothing is lost, and there is no
slow start, so it is kinder than TCP over a real distance.
"""

import asyncio
import contextlib
import math
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass

_PIECE = 64 << 10
# How far a sender may be ahead of the cap, since timers are no finer.
_SLACK = 0.004


@dataclass
class _Connection:
    trip: int = 0
    """The number of the round trip that its last counted request belongs to."""


class Link:
    """`round_trip`, in seconds, and `bandwidth`, in bytes a second each way, can be changed at any time."""

    def __init__(self, server_port: int, round_trip: float = 0.0, bandwidth: float = math.inf) -> None:
        self.round_trip, self.bandwidth = round_trip, bandwidth
        self.bytes_down = self.stalls = self.round_trips = self.held_requests = 0
        self._held_marks: list[bytes] = []
        self._marks: list[bytes] = []
        self._answered_trips = 0
        self._server_port = server_port
        self._stall_at = math.inf
        self._free_at = {"up": 0.0, "down": 0.0}
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._stop = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run)

    def stall_after(self, count: int) -> None:
        """After this many more bytes from the server, the connection that brings the next goes silent."""
        self._stall_at = self.bytes_down + count

    def hold(self, keys: Iterable[bytes]) -> None:
        """Requests that name one of the keys wait until `release`. Probes pass, so the tier stays up."""
        self._held_marks = [key.hex().encode() for key in keys]

    def release(self) -> None:
        self._held_marks = []

    def count_round_trips(self, marks: Iterable[bytes]) -> None:
        """From now on, `round_trips` is the most requests with a mark that were made in series."""
        self._marks, self.round_trips, self._answered_trips = list(marks), 0, 0

    def __enter__(self) -> "Link":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._relay, sock=self._listener, backlog=1024)
        await self._stop.wait()
        server.close()

    async def _relay(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(to_client):
            handshake = asyncio.create_task(asyncio.sleep(self.round_trip))
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
            with contextlib.closing(to_server):
                await handshake
                connection = _Connection()
                await asyncio.gather(
                    self._carry("up", connection, from_client, to_server),
                    self._carry("down", connection, from_server, to_client),
                )

    async def _carry(
        self, way: str, connection: _Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        arrival = 0.0
        while piece := await reader.read(_PIECE):
            if way == "down" and self._stalls_on(piece):
                await self._stop.wait()
            if way == "up" and self._holds(piece):
                self.held_requests += 1
                while self._held_marks:
                    await asyncio.sleep(_SLACK)
            now = self._loop.time()
            sent = self._free_at[way] = max(now, self._free_at[way]) + len(piece) / self.bandwidth
            arrival = max(arrival + 1e-6, sent + self.round_trip / 2)
            self._loop.call_at(arrival, _deliver, writer, piece)
            if way == "up":
                self._note_request(connection, piece)
            else:
                self._loop.call_at(arrival, self._note_reply, connection.trip)
            if sent > now + _SLACK:
                await asyncio.sleep(sent - now - _SLACK)
        await asyncio.sleep(arrival + _SLACK - self._loop.time())
        writer.close()

    def _holds(self, piece: bytes) -> bool:
        return any(mark in piece for mark in self._held_marks)

    def _note_request(self, connection: _Connection, piece: bytes) -> None:
        connection.trip = self._answered_trips + 1 if any(mark in piece for mark in self._marks) else 0
        self.round_trips = max(self.round_trips, connection.trip)

    def _note_reply(self, trip: int) -> None:
        self._answered_trips = max(self._answered_trips, trip)

    def _stalls_on(self, piece: bytes) -> bool:
        self.bytes_down += len(piece)
        if self.bytes_down <= self._stall_at:
            return False
        self._stall_at = math.inf
        self.stalls += 1
        return True


def _deliver(writer: asyncio.StreamWriter, piece: bytes) -> None:
    if not writer.is_closing():
        writer.write(piece)
