"""The sidecar as the L2 of LMCache's multiprocess server: one copy between its L1 and the pool."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines.lmcache import _marks, _needs, _release
from kvsidecar.engines.lmcache._pins import Pins
from kvsidecar.engines.lmcache._settings import PluginSettings
from kvsidecar.engines.lmcache._tasks import Tasks
from kvsidecar.keys import Identity, derive

logger = logging.getLogger("kvsidecar")

_Layout = tuple[tuple[tuple[int, ...], str], ...]


def _layout(shapes: Iterable[Any], dtypes: Iterable[Any]) -> _Layout:
    return tuple((tuple(shape), str(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True))


def _layout_of(memory: MemoryObj) -> _Layout:
    return _layout(memory.get_shapes(), memory.get_dtypes())


class _Model:
    """One of the models that the server caches for. Its name is only a label, and is in no key."""

    def __init__(self, name: str, settings: PluginSettings) -> None:
        self.client = EngineClient(name, settings)
        self.layouts: set[_Layout] = set()
        # One server takes any engine, dtype, chunk size and split, so those go into each key instead.
        self.namespace = Namespace(
            self.client, Identity("", settings.weights_version, "", "lmcache-server", 0)
        )


class _Chain:
    """Those of a batch's keys that are one prefix chain, which is what the sidecar evicts by."""

    def __init__(self, model: _Model, batch: Sequence[ObjectKey], indices: list[int]) -> None:
        self.model = model
        self.client = model.client
        self.indices = indices
        self.object_keys = [batch[index] for index in indices]
        self.tenant = _marks.tenant_of_salt(self.object_keys[0].cache_salt)
        self._root = model.namespace.root(self.tenant)

    def keys(self, layouts: Sequence[_Layout]) -> list[bytes]:
        self.model.layouts.update(layouts)
        return [
            derive(self._root, key.chunk_hash, key.kv_rank, key.object_group_id, key.cache_salt, layout)
            for key, layout in zip(self.object_keys, layouts, strict=True)
        ]

    def keys_and_buffers(self, objects: Sequence[MemoryObj]) -> tuple[list[bytes], list[Any]]:
        own = [objects[index] for index in self.indices]
        return self.keys([_layout_of(memory) for memory in own]), [memory.byte_array for memory in own]


class KVSidecarL2Adapter(L2AdapterInterface):
    """It reports no capacity and no usage, because the sidecar does the evicting."""

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: Any = None) -> None:
        _release.RELEASE.check(_needs.L2_NEEDS)
        super().__init__()
        self._settings = PluginSettings.read(params)
        # It serves no model, and so stores nothing.
        self._client = EngineClient("", self._settings, populate=False)
        self._models: dict[str, _Model] = {}
        self._models_lock = threading.Lock()
        self._refused_models: set[str] = set()
        self._locks = Pins()
        self._stores: Tasks[L2StoreResult] = Tasks(self._client.lane("store"))
        self._lookups: Tasks[Bitmap] = Tasks(self._client.lane("lookup"))
        self._loads: Tasks[Bitmap] = Tasks(self._client.lane("load"))
        self._client.announce("LMCache's L2 adapter", _release.RELEASE)

    def get_memory_tags(self) -> Any:
        return _release.local_memory_tags()

    def get_store_event_fd(self) -> int:
        return self._stores.event_fd

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.event_fd

    def get_load_event_fd(self) -> int:
        return self._loads.event_fd

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._stores.submit(lambda: self._store(keys, objects), L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.pop_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, MemoryLayoutDesc]
    ) -> int:
        found = Bitmap(len(keys))
        # Even after a failure, the server has to learn what it must unlock.
        return self._lookups.submit(lambda: self._lock(keys, group_layout_descs, found), found)

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.pop(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        for key in keys:
            self._locks.release(key)

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._loads.submit(lambda: self._load(keys, objects), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.pop(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        """Removes them in every layout that this server has used."""
        with self._client.guard:
            for chain in self._chains(keys):
                for layout in list(chain.model.layouts):
                    chain.client.remove(chain.keys([layout] * len(chain.indices)))

    def report_status(self) -> dict[str, Any]:
        stats = self._client.stats()
        # The server works without the sidecar, so an outage must not fail its health check.
        return {"is_healthy": True, "type": type(self).__name__, "connected": bool(stats), "sidecar": stats}

    def close(self) -> None:
        for tasks in (self._stores, self._lookups, self._loads):
            tasks.close()
        self._locks.clear()
        for client in [self._client, *(model.client for model in self._models.values())]:
            client.close()

    def _chains(self, keys: Sequence[ObjectKey]) -> list[_Chain]:
        """It leaves out the keys that are refused, since a batch may have several engines' keys."""
        sorted_indices = defaultdict(list)
        for index, key in enumerate(keys):
            sorted_indices[key.model_name, key.kv_rank, key.object_group_id, key.cache_salt].append(index)
        chains = []
        for (name, *_), indices in sorted_indices.items():
            if model := self._model(name):
                # A tenant's name may be one that cannot be used.
                with self._client.guard:
                    chains.append(_Chain(model, keys, indices))
        return chains

    def _model(self, name: str) -> _Model | None:
        """None if its keys lack an identity."""
        label, suffix, _ = name.partition(_marks.MODEL_SUFFIX)
        with self._models_lock:
            if not suffix:
                self._refuse(name)
                return None
            if label not in self._models:
                self._models[label] = _Model(label, self._settings)
            return self._models[label]

    def _refuse(self, name: str) -> None:
        if name not in self._refused_models:
            self._refused_models.add(name)
            logger.error(
                "kvsidecar refuses an engine's keys for the model %r, since they do not say which weights, "
                "options and adapter it computes with: give vLLM the kv_connector "
                "KVSidecarLMCacheMPConnector, with the kv_connector_module_path kvsidecar.engines.lmcache",
                name,
            )

    def _store(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> L2StoreResult:
        stored: list[int] = []
        for chain in self._chains(keys):
            count = chain.client.put(*chain.keys_and_buffers(objects), tenant=chain.tenant)
            stored += chain.indices[:count]
        return L2StoreResult(len(stored) == len(keys), sum(objects[index].get_size() for index in stored))

    def _lock(self, keys: list[ObjectKey], layouts: dict[int, MemoryLayoutDesc], found: Bitmap) -> Bitmap:
        for chain in self._chains(keys):
            described = layouts[chain.object_keys[0].object_group_id]
            names = chain.keys([_layout(described.shapes, described.dtypes)] * len(chain.indices))
            # Even after a gap, since a sliding window or a prefix in L1 can use those.
            for position, view in chain.client.view_each(names, chain.tenant):
                self._locks.add(chain.object_keys[position], view)
                found.set(chain.indices[position])
        return found

    def _load(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> Bitmap:
        # Not from the locks' views: LMCache's key leaves out the dtype, so a lock may be on another's chunk.
        loaded = Bitmap(len(keys))
        for chain in self._chains(keys):
            count = chain.client.get_into(*chain.keys_and_buffers(objects))
            loaded.batched_set(chain.indices[:count])
        return loaded
