"""The sidecar as the L2 of LMCache's multiprocess server: one copy between its L1 and the pool."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from kvsidecar import Span
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines.lmcache import _needs, _release
from kvsidecar.engines.lmcache._keys import identify
from kvsidecar.engines.lmcache._pins import Pins
from kvsidecar.engines.lmcache._settings import ServerSettings
from kvsidecar.engines.lmcache._tasks import Tasks
from kvsidecar.keys import Identity, derive

_Layout = tuple[tuple[tuple[int, ...], str], ...]


def _layout(shapes: Iterable[Any], dtypes: Iterable[Any]) -> _Layout:
    return tuple((tuple(shape), str(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True))


def _layout_of(memory: MemoryObj) -> _Layout:
    return _layout(memory.get_shapes(), memory.get_dtypes())


def _chains(keys: Sequence[ObjectKey]) -> Iterable[list[int]]:
    """Sorts a batch's indices into prefix chains, which is what the sidecar evicts by."""
    chains = defaultdict(list)
    for index, key in enumerate(keys):
        chains[key.model_name, key.kv_rank, key.object_group_id, key.cache_salt].append(index)
    return chains.values()


class _Model:
    """One of the models that the server caches for."""

    def __init__(self, name: str, settings: ServerSettings) -> None:
        self.client = EngineClient(name, settings)
        self.layouts: set[_Layout] = set()
        # One server takes any dtype, chunk size and split, so those go into each key instead.
        extra = {"weights_version": settings.weights_version}
        identity = Identity(name, None, "", "lmcache-server", 0, extra=extra)
        self._namespace = Namespace(self.client, identify(identity, settings))

    def keys(self, chunks: Iterable[tuple[ObjectKey, _Layout]]) -> list[bytes]:
        """One key for each, or none at all until the sidecar has been reached once."""
        return self._derive(self._namespace.root(), chunks)

    def older_keys(self, chunks: Iterable[tuple[ObjectKey, _Layout]]) -> list[bytes]:
        return self._derive(self._namespace.older_root(), chunks)

    def view_each(self, chunks: Sequence[tuple[ObjectKey, _Layout]]) -> list[tuple[int, Span]]:
        names = self.keys(chunks)
        views = self.client.view_each(names)
        gap = next((gap for gap, (position, _) in enumerate(views) if gap != position), len(views))
        older = self.older_keys(chunks) if gap < len(names) else []
        if older and self.client.copy_chain(older, names, gap):
            return self.client.view_each(names)
        return views

    def _derive(self, root: bytes | None, chunks: Iterable[tuple[ObjectKey, _Layout]]) -> list[bytes]:
        if root is None:
            return []
        keys = []
        for key, layout in chunks:
            self.layouts.add(layout)
            keys.append(
                derive(root, key.chunk_hash, key.kv_rank, key.object_group_id, key.cache_salt, layout)
            )
        return keys


class KVSidecarL2Adapter(L2AdapterInterface):
    """It reports no capacity and no usage, because the sidecar does the evicting."""

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: Any = None) -> None:
        _release.RELEASE.check(_needs.L2_NEEDS)
        super().__init__()
        self._settings = ServerSettings.read(params)
        if not self._settings.assume_plain_requests:
            raise ValueError(
                "LMCache's server does not tell kvsidecar a request's LoRA adapter, prompt embeddings or "
                "tenant, so requests that differ in those would get each other's KV: add "
                '"adapter_params": {"assume_plain_requests": true} if no request has any'
            )
        # It serves no model, and so stores nothing.
        self._client = EngineClient("", self._settings, populate=False)
        self._models: dict[str, _Model] = {}
        self._models_lock = threading.Lock()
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
            for chain in _chains(keys):
                model = self._model(keys[chain[0]])
                for layout in list(model.layouts):
                    chunks = [(keys[index], layout) for index in chain]
                    model.client.remove(model.keys(chunks) + model.older_keys(chunks))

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

    def _model(self, key: ObjectKey) -> _Model:
        with self._models_lock:
            if key.model_name not in self._models:
                self._models[key.model_name] = _Model(key.model_name, self._settings)
            return self._models[key.model_name]

    def _store(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> L2StoreResult:
        stored: list[int] = []
        for chain in _chains(keys):
            model = self._model(keys[chain[0]])
            if names := model.keys((keys[index], _layout_of(objects[index])) for index in chain):
                stored += chain[: model.client.put(names, [objects[index].byte_array for index in chain])]
        return L2StoreResult(len(stored) == len(keys), sum(objects[index].get_size() for index in stored))

    def _lock(self, keys: list[ObjectKey], layouts: dict[int, MemoryLayoutDesc], found: Bitmap) -> Bitmap:
        for chain in _chains(keys):
            model = self._model(keys[chain[0]])
            described = layouts[keys[chain[0]].object_group_id]
            layout = _layout(described.shapes, described.dtypes)
            # Even after a gap, since a sliding window or a prefix in L1 can use those.
            for position, view in model.view_each([(keys[index], layout) for index in chain]):
                self._locks.add(keys[chain[position]], view)
                found.set(chain[position])
        return found

    def _load(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> Bitmap:
        # Not from the locks' views: LMCache's key leaves out the dtype, so a lock may be on another's chunk.
        loaded = Bitmap(len(keys))
        for chain in _chains(keys):
            model = self._model(keys[chain[0]])
            if names := model.keys((keys[index], _layout_of(objects[index])) for index in chain):
                count = model.client.get_into(names, [objects[index].byte_array for index in chain])
                loaded.batched_set(chain[:count])
        return loaded
