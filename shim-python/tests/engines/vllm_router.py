"""Follows an engine's KV events over ZeroMQ, as a router does, and checks that ours make sense in order."""

import itertools

import msgspec
import zmq
from vllm.distributed.kv_events import KVEventBatch

from rigs.harness import eventually


class Router:
    def __init__(self, endpoint, core):
        self.cached = {}
        """What it knows of each block in the sidecar, by KV cache group and hash."""
        self.own = {}
        """The same for every block that vLLM itself has ever reported."""
        self._missed = set()
        self._core, self._marks = core, itertools.count()
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        eventually(lambda: self._read(milliseconds=50))

    def catch_up(self):
        """Steps the engine for as long as its own loop would, and returns `cached`."""
        eventually(lambda: not self.step())
        assert self._read(milliseconds=20_000)
        return self.cached

    def step(self):
        self._core.get_output()
        scheduler = self._core.engine_core.scheduler
        return scheduler.has_requests() or self._core.engine_core.batch_queue

    def restart(self):
        self._missed, self.cached = set(self.cached), {}

    def agrees_with_vllm(self):
        return all(self.own[name] == block for name, block in self.cached.items())

    def close(self):
        self._socket.close(linger=0)

    def _read(self, milliseconds):
        """Whether a mark that follows all that has been published came through."""
        mark = float(next(self._marks))
        self._core.engine_core.scheduler.kv_event_publisher.publish(KVEventBatch(ts=mark, events=[]))
        while self._socket.poll(milliseconds):
            _topic, _number, payload = self._socket.recv_multipart()
            stamp, events, *_ = msgspec.msgpack.decode(payload)
            for event in events:
                self._apply(event)
            if stamp == mark:
                return True
        return False

    def _apply(self, event):
        kind, medium, group = event.pop("type"), event.pop("medium", None), event.get("group_idx")
        if kind == "BlockRemoved" and medium == "CPU":
            for name in event["block_hashes"]:
                assert self.cached.pop((group, name), None) or (group, name) in self._missed
        if kind != "BlockStored":
            return
        names, parent, size = event.pop("block_hashes"), event.pop("parent_block_hash"), event["block_size"]
        tokens, extras = event.pop("token_ids"), event.pop("extra_keys", [])
        for index, (name, extra) in enumerate(zip(names, extras, strict=True)):
            if medium == "CPU":
                assert (group, name) not in self.cached
                assert parent is None or (group, parent) in self.cached
            block = {"parent": parent, "tokens": tokens[index * size :][:size], "extra": extra}
            {"CPU": self.cached, "GPU": self.own}[medium][group, name] = event | block
            parent = name
