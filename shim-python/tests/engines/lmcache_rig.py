"""Real LMCache engines over KV that lies in CPU tensors, since LMCache's own connectors need a GPU.

As a program, it stores a prompt through the sidecar in $KVSIDECAR_SOCKET.
"""

import contextlib
import gc
import importlib.util
import multiprocessing
import pkgutil
import tempfile
import uuid
from pathlib import Path

import pytest
import torch
import yaml

from rigs.harness import ROOT, eventually
from rigs.tiered import holds_nothing

IN_PROCESS = "lmcache.inprocess" if importlib.util.find_spec("lmcache.inprocess") else "lmcache"


def in_process(name):
    return pkgutil.resolve_name(f"{IN_PROCESS}.v1.{name}")


LMCacheEngine = in_process("cache_engine:LMCacheEngine")
LMCacheEngineConfig = in_process("config:LMCacheEngineConfig")
LMCacheMetadata = in_process("metadata:LMCacheMetadata")
ChunkedTokenDatabase = in_process("token_database:ChunkedTokenDatabase")
GPUConnectorInterface = in_process("gpu_connector.gpu_connectors:GPUConnectorInterface")
VLLMPagedMemLayerwiseGPUConnector = in_process(
    "gpu_connector.gpu_connectors:VLLMPagedMemLayerwiseGPUConnector"
)

DOCUMENTED = (ROOT / "docs/lmcache.md").read_text().split("```yaml")[1].split("```")[0]
CHUNK, LAYERS, HEADS, HEAD_SIZE = 16, 3, 2, 32
PROMPT = list(range(1000, 1000 + 4 * CHUNK + 5))


def configure(name="MaruBackend", extra=None, **changes):
    """The configuration that docs/lmcache.md gives, with small chunks and partial ones."""
    settings = yaml.safe_load(DOCUMENTED.replace("MaruBackend", name))
    settings["extra_config"] |= extra or {}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(settings | {"chunk_size": CHUNK, "save_unfull_chunk": True} | changes, file)
        file.flush()
        return LMCacheEngineConfig.from_file(file.name)


def describe(rank=0, ranks=1, mla=False, **changes):
    fields = {
        "model_name": "tiny",
        "world_size": ranks,
        "local_world_size": ranks,
        "worker_id": rank,
        "local_worker_id": rank,
        "kv_dtype": torch.bfloat16,
        "kv_shape": (LAYERS, 1, CHUNK, 1, HEAD_SIZE) if mla else (LAYERS, 2, CHUNK, HEADS, HEAD_SIZE),
        "use_mla": mla,
        "role": "worker",
        "chunk_size": CHUNK,
        "engine_id": uuid.uuid4().hex[:8],
    }
    return LMCacheMetadata(**fields | changes)


def random_kv(metadata, tokens=None, seed=0):
    """One tensor of random bits for each layer group, as (K and V, layers, tokens, width)."""
    generator = torch.Generator().manual_seed(seed)
    groups = zip(metadata.get_shapes(tokens or len(PROMPT)), metadata.get_dtypes(), strict=True)
    return [
        torch.randint(
            256, (*shape[:3], shape[3] * dtype.itemsize), generator=generator, dtype=torch.uint8
        ).view(dtype)
        for shape, dtype in groups
    ]


def same_bits(left, right, tokens=None):
    pairs = zip(left, right, strict=True)
    return all(
        torch.equal(a.view(torch.uint8)[:, :, :tokens], b.view(torch.uint8)[:, :, :tokens]) for a, b in pairs
    )


def pool_offset(tensor, sidecar):
    """Where in the pool's file the tensor's memory is, or None if it is not mapped from there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, offset, *_, path = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if path == str(sidecar.pool) and start <= tensor.data_ptr() < end:
            return tensor.data_ptr() - start + int(offset, 16)
    return None


class WholeChunks(GPUConnectorInterface):
    def from_gpu(self, memory, start, end, kv, **_):
        for group, tensor in enumerate(kv):
            memory.get_tensor(group).copy_(tensor[:, :, start:end])

    def to_gpu(self, memory, start, end, kv, **_):
        for group, tensor in enumerate(kv):
            assert memory.get_tensor(group).shape == tensor[:, :, start:end].shape
            tensor[:, :, start:end] = memory.get_tensor(group)

    def batched_from_gpu(self, objects, starts, ends, **arguments):
        for chunk in zip(objects, starts, ends, strict=True):
            self.from_gpu(*chunk, **arguments)

    def batched_to_gpu(self, objects, starts, ends, **arguments):
        for chunk in zip(objects, starts, ends, strict=True):
            self.to_gpu(*chunk, **arguments)

    def get_shape(self, tokens):
        return torch.Size([2, LAYERS, tokens, HEADS * HEAD_SIZE])


class LayerByLayer(VLLMPagedMemLayerwiseGPUConnector):
    """LMCache accepts only subclasses of its own layer-wise connectors. This one keeps their shapes."""

    def __init__(self, metadata):
        self.use_mla, self.hidden_dim_size = metadata.use_mla, metadata.get_shapes()[0][3]

    def batched_from_gpu(self, layers, starts, ends, kv, **_):
        for layer, objects in enumerate(layers):
            for memory, start, end in zip(objects, starts, ends, strict=True):
                memory.tensor.copy_(kv[0][:, layer, start:end].transpose(0, 1).squeeze(1))
            yield
        yield

    def batched_to_gpu(self, starts, ends, kv, **_):
        for layer in range(LAYERS):
            for memory, start, end in zip((yield), starts, ends, strict=True):
                kv[0][:, layer, start:end].transpose(0, 1).squeeze(1).copy_(memory.tensor)
        yield
        yield


class Worker:
    def __init__(self, config=None, metadata=None, start=True):
        self.config, self.metadata = config or configure(), metadata or describe()
        connector = LayerByLayer(self.metadata) if self.config.use_layerwise else WholeChunks()
        chunks = ChunkedTokenDatabase(self.config, self.metadata)
        self.engine = LMCacheEngine(self.config, self.metadata, chunks, connector, None, None)
        if start:
            self.engine.post_init()

    @property
    def backend(self):
        return self.engine.storage_manager.storage_backends[self.config.storage_plugins[0]]

    def keys(self, tokens=PROMPT):
        return [key for _, _, key in self.engine.token_database.process_tokens(tokens)]

    def store(self, tokens=PROMPT, seed=0, **arguments):
        """Returns the KV once its puts are done."""
        kv = random_kv(self.metadata, len(tokens), seed)
        if self.config.use_layerwise:
            list(self.engine.store_layer(tokens, kv=kv, **arguments))
        else:
            self.engine.store(tokens, kv=kv, **arguments)
        self.backend.batched_submit_put_task([], [])[0].result()
        return kv

    def retrieve(self, tokens=PROMPT, **arguments):
        """Returns how many tokens were retrieved, and the KV."""
        kv = random_kv(self.metadata, len(tokens), seed=999)
        if self.config.use_layerwise:
            *_, mask = self.engine.retrieve_layer(tokens, kv=kv, **arguments)
        else:
            mask = self.engine.retrieve(tokens, kv=kv, **arguments)
        return int(mask.sum()), kv

    def restores(self, kv, tokens=None, **arguments):
        count, retrieved = self.retrieve(**arguments)
        return count == (tokens or len(PROMPT)) and same_bits(retrieved, kv, count)

    def close(self):
        self.engine.close()


@pytest.fixture
def make_worker(sidecar, monkeypatch):
    monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
    monkeypatch.setenv("KVSIDECAR_TIMEOUT", "5")
    with contextlib.ExitStack() as stack:
        # Each engine starts with a full collection, which otherwise takes longer than its test.
        gc.freeze()
        stack.callback(gc.unfreeze)
        # An engine also changes the start method for the whole process.
        stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(), force=True)
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(Worker(*arguments, **options))
        )


def nothing_is_held(sidecar):
    return eventually(lambda: holds_nothing(sidecar))


if __name__ == "__main__":
    with contextlib.closing(Worker()) as worker:
        worker.engine.store(PROMPT, kv=random_kv(worker.metadata))
