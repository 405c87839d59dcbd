"""An engine's KV cache as the stores are given it: whole chunks, or chunks in pieces."""

import functools
import mmap
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Shape:
    """A batch of chunks. Each has `blocks` pieces in each of `planes`: a layer's K, or its V."""

    chunks: int
    piece_bytes: int
    planes: int = 1
    blocks: int = 1

    @property
    def chunk_bytes(self) -> int:
        return self.planes * self.blocks * self.piece_bytes

    @property
    def nbytes(self) -> int:
        return self.chunks * self.chunk_bytes

    @property
    def is_paged(self) -> bool:
        return self.chunk_bytes > self.piece_bytes

    def whole(self) -> "Shape":
        return Shape(self.chunks, self.chunk_bytes)


class Cache:
    """Memory of some shape, with a block table for each chunk. A paged cache's blocks are shuffled."""

    def __init__(self, memory: Bytes, shape: Shape) -> None:
        self.shape, count = shape, shape.chunks * shape.blocks
        self.array = memory[: shape.nbytes].reshape(shape.planes, count, shape.piece_bytes)
        ids = np.random.default_rng().permutation(count) if shape.is_paged else np.arange(count)
        self.tables: list[list[int]] = ids.reshape(shape.chunks, -1).tolist()

    @functools.cached_property
    def pieces(self) -> list[list[Bytes]]:
        return [[plane[block] for plane in self.array for block in table] for table in self.tables]

    @functools.cached_property
    def addresses(self) -> list[list[int]]:
        return [[piece.ctypes.data for piece in chunk] for chunk in self.pieces]

    def change(self) -> None:
        """Alters every byte, so that an earlier round's cannot pass for this one's."""
        self.array += 1

    def equals(self, other: "Cache") -> bool:
        mine, theirs = self.array.view(np.uint64), other.array.view(np.uint64)
        tables = zip(self.tables, other.tables, strict=True)
        return all(np.array_equal(mine[:, one], theirs[:, another]) for one, another in tables)


def fill(memory: Bytes) -> Bytes:
    generator = np.random.default_rng()
    for start in range(0, memory.size, MIB):
        words = memory[start : start + MIB].view(np.uint64)
        words[:] = generator.bit_generator.random_raw(words.size)
    return memory


@functools.cache
def engine_memory(nbytes: int) -> Bytes:
    """Private memory in the system's default pages, as torch's is. numpy would ask for huge ones."""
    return fill(np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8))
