"""A stand-in for the CUDA driver, and as much of torch as the client uses with it."""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from kvsidecar.layout import Layer, PagedKV
from rigs import ptx

KERNEL, BATCH, SINGLE = 1, 2, 4
FIELDS = """
    capturing saves_hang loads_hang failing_methods corrupting_methods slow_methods
    registration_fails registration_is_elsewhere registration_hangs_after
    broken_captures refusals registered registering last_registering_thread
    streams allocations launches batches singles loads_may_reorder
    free_kib multiprocessors largest_registration_mib kernel_ms
"""


class Panel(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in FIELDS.split()]

    def reset(self):
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))
        self.registration_hangs_after = -1
        self.free_kib = 8 << 20
        self.multiprocessors = 132


def build(directory, driver=13):
    """`driver` is 11 for none of the batch calls, 12 for that of CUDA 12.8, and 13 for its successor."""
    library = directory / "libcuda.so.1"
    command = ["c++", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-DDRIVER={driver}"]
    # A device faults on a misaligned access, and so does this.
    command += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"]
    command += ["-I", ptx.SOURCE.parent, "-I", ptx.NVIDIA / "cuda_runtime/include"]
    subprocess.run([*command, Path(__file__).with_suffix(".cpp"), "-o", library], check=True)
    return library


def load(library):
    """The client then finds it by its name, for as long as the process lives."""
    panel = Panel.in_dll(ctypes.CDLL(library), "panel")
    panel.reset()
    return panel


class Event:
    device = SimpleNamespace(type="cuda", index=0)

    def __init__(self):
        self._has_happened = ctypes.c_int(0)
        self.cuda_event = ctypes.addressof(self._has_happened)

    def happen(self):
        self._has_happened.value = 1


class Stream:
    """The engine's stream. Its kernels are functions, which run only when a test says so."""

    def __init__(self):
        self._queue = []

    def launch(self, kernel):
        self._queue.append((kernel, []))

    def record_event(self):
        event = Event()
        if self._queue:
            self._queue[-1][1].append(event)
        else:
            event.happen()
        return event

    def run_next_kernel(self):
        kernel, events = self._queue.pop(0)
        kernel()
        for event in events:
            event.happen()


def torch_with(stream, hip=None):
    return SimpleNamespace(
        cuda=SimpleNamespace(current_stream=lambda _: stream), version=SimpleNamespace(hip=hip)
    )


class Tensor:
    """An array that the client takes for a tensor."""

    dtype = "uint8"

    def __init__(self, array, device="cuda"):
        self.array = array
        self.shape = array.shape
        self.device = SimpleNamespace(type=device, index=0)

    def data_ptr(self):
        return self.array.ctypes.data | (self.device.type == "cuda") << 63

    def stride(self):
        return tuple(stride // self.array.itemsize for stride in self.array.strides)

    def element_size(self):
        return self.array.itemsize


def random_bytes(*shape, seed=0):
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(np.prod(shape))), np.uint8).reshape(
        shape
    )


def paged(array):
    """An array of layers, blocks and bytes as a cache on the device."""
    return PagedKV([Layer([Tensor(layer)]) for layer in array])
