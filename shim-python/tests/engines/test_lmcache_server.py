import contextlib
import itertools
import os
import select

import pytest
import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig
from lmcache.v1.memory_management import MemoryObjMetadata, TensorMemoryObj

from engines import tiny
from engines.lmcache_pods import ADAPTER, CHUNK, lmcache_server, through_server
from engines.lmcache_rig import nothing_is_held
from rigs.chunks import MIB, payload, turn_over
from rigs.harness import eventually, free_port

# As our connector names a model and a request.
IDENTIFIED = {"model_name": "tiny##kvsidecar-3", "cache_salt": "a" * 40}
LAYOUT = MemoryLayoutDesc([torch.Size([2, 3, 16, 64])], [torch.bfloat16])


def test_vllm_hits_through_the_adapter_after_lmcaches_server_is_restarted(sidecar, tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    port, log = free_port(), tmp_path / "server.log"
    prompt, fillers = tiny.prompt(0, 300), (tiny.prompt(seed, CHUNK + 1) for seed in itertools.count(1))

    def caches_again():
        before = sidecar.stats()["chunks"], sidecar.stats()["lookups"]
        vllm.hit(next(fillers), tokens=1)
        return sidecar.stats()["chunks"] > before[0] and sidecar.stats()["lookups"] > before[1]

    settings = {"lmcache.mp.heartbeat_interval": 1.0}
    with contextlib.ExitStack() as servers:
        servers.enter_context(lmcache_server(sidecar, port, log))
        with through_server(tmp_path / "model", sidecar, port, settings) as vllm:
            ((cold, cached),) = vllm.run(prompt)
            vllm.settle()
            assert cached == 0
            eventually(lambda: sidecar.stats()["chunks"] == 2)
            # Otherwise wrong KV could pass for right.
            assert vllm.run([7] * 256 + prompt[256:])[0][0] != cold
            vllm.settle()
            servers.close()
            servers.enter_context(lmcache_server(sidecar, port, log))
            eventually(caches_again, 60)
            hits = sidecar.stats()["hit_chunks"]
            assert vllm.run(prompt) == [(cold, 256)]
            assert sidecar.stats()["hit_chunks"] == hits + 2
            assert nothing_is_held(sidecar)


class Adapter:
    """Calls the adapter as the server does: it submits, waits on the eventfd, and takes the result once."""

    def __init__(self, **params):
        self.l2 = create_l2_adapter(PluginL2AdapterConfig.from_dict(ADAPTER | {"adapter_params": params}))

    def store(self, keys, layout=LAYOUT):
        task = self.l2.submit_store_task(keys, [chunk(layout, key) for key in keys])
        return self._result(
            self.l2.get_store_event_fd(), lambda: self.l2.pop_completed_store_tasks().get(task)
        )

    def lock(self, keys, layout=LAYOUT):
        task = self.l2.submit_lookup_and_lock_task(keys, {0: layout, 1: layout})
        fd = self.l2.get_lookup_and_lock_event_fd()
        return self._result(fd, lambda: self.l2.query_lookup_and_lock_result(task)).get_indices_list()

    def load(self, keys, layout=LAYOUT):
        """The indices of those that were loaded. They must be right."""
        objects = [chunk(layout, "blank") for _ in keys]
        task = self.l2.submit_load_task(keys, objects)
        loaded = self._result(self.l2.get_load_event_fd(), lambda: self.l2.query_load_result(task))
        for index in loaded.get_indices_list():
            assert torch.equal(objects[index].raw_data, chunk(layout, keys[index]).raw_data)
        return loaded.get_indices_list()

    def _result(self, fd, take):
        assert select.select([fd], [], [], 20)[0]
        os.eventfd_read(fd)
        result = take()
        assert take() is None
        return result


def chunk(layout, key):
    size = sum(
        shape.numel() * dtype.itemsize for shape, dtype in zip(layout.shapes, layout.dtypes, strict=True)
    )
    data = torch.frombuffer(bytearray(payload(repr((key, layout)).encode(), size)), dtype=torch.uint8)
    groups = {"shapes": layout.shapes, "dtypes": layout.dtypes}
    return TensorMemoryObj(
        data, MemoryObjMetadata(layout.shapes[0], layout.dtypes[0], 0, size, 1, **groups), None
    )


def object_keys(count, **changes):
    return [ObjectKey(bytes([index]), **IDENTIFIED | {"kv_rank": 0} | changes) for index in range(count)]


@pytest.fixture
def make_adapter(sidecar):
    with contextlib.ExitStack() as stack:

        def make(**params):
            adapter = Adapter(socket=sidecar.socket, **params)
            stack.callback(adapter.l2.close)
            return adapter

        yield make


def test_each_rank_and_group_is_answered_key_by_key(make_adapter):
    layout = MemoryLayoutDesc(
        [torch.Size([3, 16, 64]), torch.Size([3, 16, 12])], [torch.bfloat16, torch.uint8]
    )
    rows = object_keys(8), object_keys(8, kv_rank=1), object_keys(8, object_group_id=1)
    keys = [key for column in zip(*rows, strict=True) for key in column]
    present = [index for index in range(24) if index not in (2, 5, 7, 21)]
    stored = [keys[index] for index in present]
    assert make_adapter().store(stored, layout).bytes_transferred() == 20 * chunk(layout, "").get_size()
    adapter = make_adapter()
    assert adapter.lock(keys, layout) == present
    assert adapter.load(stored, layout) == list(range(20))


def test_another_identity_misses_in_l2(make_adapter):
    adapter, keys = make_adapter(), object_keys(2)
    assert adapter.store(keys).is_successful()
    for change in [{"kv_rank": 1}, {"object_group_id": 1}, {"cache_salt": "b" * 40}]:
        assert adapter.lock(object_keys(2, **change)) == []
    assert make_adapter(weights_version="2").lock(keys) == []
    assert adapter.lock(keys) == [0, 1]
    half = MemoryLayoutDesc(LAYOUT.shapes, [torch.float16])
    assert adapter.lock(keys, half) == adapter.load(keys, half) == []


def test_locks_are_counted_and_outlast_heavy_writes(make_adapter, sidecar, client):
    adapter, keys = make_adapter(), object_keys(3)
    adapter.store(keys)
    assert adapter.lock(keys) == adapter.lock(keys) == [0, 1, 2]
    adapter.l2.submit_unlock(keys)
    turn_over(client, "other", 80 * MIB)
    assert adapter.load(keys) == [0, 1, 2]
    adapter.l2.submit_unlock(keys * 2)
    assert nothing_is_held(sidecar)
    adapter.l2.delete(keys[1:2])
    assert adapter.lock(keys) == [0, 2]


def test_every_task_ends_while_the_sidecar_is_away(make_adapter, sidecar):
    adapter, keys = make_adapter(), object_keys(2)
    adapter.store(keys)
    assert adapter.lock(keys) == [0, 1]
    assert adapter.l2.report_status()["connected"]
    sidecar.stop()
    assert adapter.load(keys) == adapter.lock(keys) == []
    assert not adapter.store(keys).is_successful()
    sidecar.start()
    assert eventually(lambda: adapter.load(keys)) == [0, 1]


def test_keys_that_lack_an_identity_are_refused_with_one_error_whatever_their_salt(
    make_adapter, sidecar, caplog
):
    adapter, ours, theirs = make_adapter(), object_keys(2), object_keys(2, model_name="tiny")
    assert not adapter.store(theirs + ours).is_successful()
    assert sidecar.stats()["chunks"] == 2
    assert adapter.lock(theirs + ours) == adapter.load(theirs + ours) == [2, 3]
    assert caplog.text.count("KVSidecarLMCacheMPConnector") == 1


def test_the_setting_that_is_gone_is_refused_with_the_step_to_take(make_adapter):
    with pytest.raises(ValueError, match=r"assume_plain_requests': remove it.*KVSidecarLMCacheMPConnector"):
        make_adapter(assume_plain_requests=True)


def test_every_task_that_raises_ends_as_a_counted_miss(make_adapter, sidecar, monkeypatch):
    adapter, keys = make_adapter(), object_keys(2)
    adapter.store(keys)
    monkeypatch.setattr("kvsidecar.engines.lmcache.l2.derive", None)
    assert adapter.lock(keys) == adapter.load(keys) == []
    assert not adapter.store(keys).is_successful()
    adapter.l2.delete(keys)
    eventually(lambda: sidecar.stats()["engine_errors"] == 4)
    assert nothing_is_held(sidecar)
