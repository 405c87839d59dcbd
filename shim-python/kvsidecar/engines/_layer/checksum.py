"""Checksums of tensors, taken on whichever device they are.

A tensor's bytes are cut into rows of 32-bit words. A row's sum has each word times a 64-bit factor that
belongs to its position, so it changes when values are moved or signs are flipped. The sums go into keys,
so what a given tensor yields must never change. They are no defence against an input that is made to
collide: `digest` is for what a request sends.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kvsidecar import keys
from kvsidecar.engines._layer.unseen import Unseen

_ROW_WORDS = 16_384
_ROW_BYTES = 4 * _ROW_WORDS
# A piece takes twice its size in scratch memory, which should fit a CPU's cache and spare a GPU's launches.
_CPU_PIECE_BYTES = 1 << 20
_DEVICE_PIECE_BYTES = 16 << 20


class Piece(NamedTuple):
    """Some rows of a tensor, with their sums."""

    name: str
    start: int
    sums: torch.Tensor


def of_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    """It covers their names, shapes and dtypes too."""
    plain = dict(plain_tensors(tensors))
    return of_pieces(plain, pieces(plain))


def of_pieces(tensors: Mapping[str, torch.Tensor], parts: list[Piece]) -> str:
    shapes = [[name, str(one.dtype), list(one.shape), _order(one)] for name, one in tensors.items()]
    checksum = hashlib.sha256(keys.encode(shapes))
    for piece in parts:
        checksum.update(piece.sums.cpu().numpy().tobytes())
    return checksum.hexdigest()


def pieces(tensors: Mapping[str, torch.Tensor]) -> list[Piece]:
    """Of plain tensors. It does not wait for a device."""
    parts = []
    # New memory for each piece would cost a CPU several times as much in page faults as the sums do.
    scratch = functools.cache(lambda device: torch.empty(0, dtype=torch.int64, device=device))
    for name, tensor in tensors.items():
        data = memory(tensor)
        starts = range(0, len(data), _piece_bytes(data))
        parts += [Piece(name, start, row_sums(data, start, scratch(data.device))) for start in starts]
    return parts


def row_sums(data: torch.Tensor, start: int, scratch: torch.Tensor) -> torch.Tensor:
    """Those of the piece of a tensor's `memory` that begins at this byte. `scratch` grows as it must."""
    piece = data[start : start + _piece_bytes(data)]
    row_bytes = min(_ROW_BYTES, len(piece) + -len(piece) % 4)
    if len(piece) % row_bytes or piece.storage_offset() % 4:
        piece = torch.cat([piece, piece.new_zeros(-len(piece) % row_bytes)])
    rows = piece.view(torch.int32).view(-1, row_bytes // 4)
    wide = scratch.resize_(rows.shape).copy_(rows)
    return wide.mul_(_factors(data.device)[: row_bytes // 4]).sum(1)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor as whole numbers, which can be indexed and compared whatever its dtype."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def memory(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes in the order in which they lie, so that a transposed weight needs no copy."""
    return tensor.permute(_order(tensor)).contiguous().view(-1).view(torch.uint8)


def is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.permute(_order(tensor)).is_contiguous())


def plain_tensors(tensors: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that hold the bytes. A quantized weight may be only a wrapper around several."""
    for name, tensor in tensors.items():
        if hasattr(tensor, "device_mesh"):
            raise Unseen(f"other processes hold a part of {name}")
        if hasattr(tensor, "__tensor_flatten__"):
            inner, _ = tensor.__tensor_flatten__()
            yield from plain_tensors({f"{name}.{part}": getattr(tensor, part) for part in inner})
        elif tensor.is_meta or tensor.layout != torch.strided:
            raise Unseen(f"{name} is offloaded, or packed where it cannot be read")
        else:
            yield name, tensor.detach().as_subclass(torch.Tensor)


def digest(tensor: torch.Tensor) -> keys.Value:
    """A SHA-256 of its values, with its dtype and shape."""
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(data.numpy().data).digest()]


def _order(tensor: torch.Tensor) -> list[int]:
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _piece_bytes(data: torch.Tensor) -> int:
    return _CPU_PIECE_BYTES if data.is_cpu else _DEVICE_PIECE_BYTES


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    random_bytes = bytearray(hashlib.shake_128(b"kvsidecar/checksum/3").digest(8 * _ROW_WORDS))
    return (torch.frombuffer(random_bytes, dtype=torch.int64) | 1).to(device)
