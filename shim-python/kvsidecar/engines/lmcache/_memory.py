"""LMCache's memory objects in the pool, and how a stored chunk tells its shape.

A full chunk of the engine's usual form is stored bare, since its size tends to be a whole number of pages
and one more byte would cost another. Any other chunk, such as a partial one or one with several layer
groups, ends in a trailer that describes it, and is never as long as a bare one.
"""

import json
import struct
from typing import Any, NamedTuple

import torch
from lmcache.v1.memory_management import (
    MemoryAllocatorInterface,
    MemoryFormat,
    MemoryObj,
    MemoryObjMetadata,
    TensorMemoryObj,
)

from kvsidecar import Span
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.lmcache._release import Config, Metadata

_LENGTH = struct.Struct("<I")


class Form(NamedTuple):
    shapes: list[torch.Size]
    dtypes: list[torch.dtype]
    fmt: MemoryFormat

    @classmethod
    def of(cls, memory: MemoryObj) -> "Form":
        meta = memory.metadata
        return cls(list(meta.shapes or [meta.shape]), list(meta.dtypes or [meta.dtype]), meta.fmt)

    @classmethod
    def usual(cls, config: Config, metadata: Metadata) -> "Form":
        layers, halves, _, heads, head_size = metadata.kv_shape
        tokens, width = config.chunk_size, heads * head_size
        if config.use_layerwise:
            shape = [tokens, width] if metadata.use_mla else [tokens, halves, width]
            fmt = MemoryFormat.KV_T2D
        else:
            shape, fmt = [halves, layers, tokens, width], MemoryFormat.KV_2LTD
        return cls(
            [torch.Size(shape)], [metadata.kv_dtype], MemoryFormat.KV_MLA_FMT if metadata.use_mla else fmt
        )

    @property
    def nbytes(self) -> int:
        return sum(
            shape.numel() * dtype.itemsize for shape, dtype in zip(self.shapes, self.dtypes, strict=True)
        )


class PoolObject(TensorMemoryObj):
    """Its memory is held for as long as it, or a tensor over it, is alive, whatever LMCache's counts say."""

    def __init__(self, data: torch.Tensor, form: Form, reservation: Span | None = None) -> None:
        metadata = MemoryObjMetadata(
            shape=form.shapes[0],
            dtype=form.dtypes[0],
            address=data.data_ptr(),
            phy_size=form.nbytes,
            ref_count=1,
            fmt=form.fmt,
            shapes=list(form.shapes),
            dtypes=list(form.dtypes),
        )
        super().__init__(data[: form.nbytes], metadata, parent_allocator=None)
        self._form = form
        self._reservation = reservation

    def take_reservation(self) -> Span | None:
        """A reservation takes one key, and only if its trailer is still true."""
        reservation, self._reservation = self._reservation, None
        return reservation if Form.of(self) == self._form else None


class PoolAllocator(MemoryAllocatorInterface):
    """With the pool full or the sidecar away it gives None, and LMCache then stores less."""

    def __init__(self, client: EngineClient, usual: Form, for_cuda: bool) -> None:
        self._client = client
        self._usual = usual
        self._for_cuda = for_cuda

    def allocate(
        self, shapes: Any, dtypes: Any, fmt: MemoryFormat | None = None, allocator_type: str | None = None
    ) -> MemoryObj | None:
        batch = self.batched_allocate(shapes, dtypes, 1, fmt)
        return batch[0] if batch else None

    def batched_allocate(
        self,
        shapes: Any,
        dtypes: Any,
        batch_size: int,
        fmt: MemoryFormat | None = None,
        allocator_type: str | None = None,
    ) -> list[MemoryObj] | None:
        with self._client.guard:
            shapes, dtypes = self._adapt_shapes_and_dtypes(shapes, dtypes)
            return self._reserve(Form(list(shapes), list(dtypes), fmt or self._usual.fmt), batch_size)
        return None

    def _reserve(self, form: Form, batch_size: int) -> list[MemoryObj] | None:
        trailer = self._trailer(form)
        spans = self._client.reserve([form.nbytes + len(trailer)] * batch_size)
        if len(spans) < batch_size:
            return None
        batch = []
        for span in spans:
            memoryview(span)[form.nbytes :] = trailer
            data = self._in_place(span)
            batch.append(self._private(form) if data is None else PoolObject(data, form, span))
        return batch

    def free(self, memory_obj: MemoryObj, allocator_type: str | None = None) -> None:
        memory_obj.invalidate()
        memory_obj.take_reservation()
        memory_obj.raw_data = torch.empty(0, dtype=torch.uint8)

    def batched_free(
        self, memory_objs: list[MemoryObj], allocator_type: str | None = None, update_stats: bool = True
    ) -> None:
        for memory in memory_objs:
            self.free(memory)

    def pieces(self, memory: MemoryObj) -> list[Any]:
        """What to `put` for an object that has no reservation."""
        return [memory.byte_array, self._trailer(Form.of(memory))]

    def open(self, view: Span) -> MemoryObj:
        """An object over a stored chunk, or a copy of one that cannot be used where it is."""
        form = self.form(view)
        if (data := self._in_place(view)) is not None:
            return PoolObject(data, form)
        memory = self._private(form)
        self._client.read([view], [memory.raw_data])
        return memory

    def form(self, view: Span) -> Form:
        if view.nbytes == self._usual.nbytes:
            return self._usual
        end = view.nbytes - _LENGTH.size
        (length,) = _LENGTH.unpack(self._read(view, end, _LENGTH.size))
        shapes, dtypes, fmt = json.loads(self._read(view, end - length, length))
        return Form(
            list(map(torch.Size, shapes)), [getattr(torch, name) for name in dtypes], MemoryFormat[fmt]
        )

    def _trailer(self, form: Form) -> bytes:
        if form == self._usual:
            return b""
        dtypes = [str(dtype).removeprefix("torch.") for dtype in form.dtypes]
        text = json.dumps([form.shapes, dtypes, form.fmt.name]).encode()
        if form.nbytes + len(text) + _LENGTH.size == self._usual.nbytes:
            text += b" "
        return text + _LENGTH.pack(len(text))

    def _read(self, view: Span, offset: int, length: int) -> bytearray:
        data = bytearray(length)
        self._client.read([view], [data], offset=offset)
        return data

    def _in_place(self, span: Span) -> torch.Tensor | None:
        if not span.contiguous:
            return None
        data = torch.frombuffer(span, dtype=torch.uint8)
        # LMCache's kernels address host memory directly, and the pool is registered in the background.
        return None if self._for_cuda and not data.is_pinned() else data

    def _private(self, form: Form) -> PoolObject:
        return PoolObject(torch.empty(form.nbytes, dtype=torch.uint8, pin_memory=self._for_cuda), form)
