"""The order and arguments of the shim's calls on the CUDA driver. It does not show that a GPU works."""

import subprocess
from pathlib import Path

import pytest

from rigs.actors import actor
from rigs.harness import eventually

SCRIPT = """
    import ctypes, types
    import numpy as np
    from kvsidecar.layout import Layer, PagedKV

    stream = types.SimpleNamespace(cuda_stream=1234)
    cuda = types.SimpleNamespace(current_stream=lambda device: stream)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    driver = ctypes.CDLL("libcuda.so.1")
    counter = lambda name: ctypes.c_int.in_dll(driver, name)

    class OnDevice:
        device, dtype = types.SimpleNamespace(type="cuda", index=0), "uint8"
        def __init__(self, array): self.array, self.shape = array, array.shape
        def data_ptr(self): return self.array.ctypes.data | 1 << 63
        def stride(self): return self.array.strides
        def element_size(self): return 1

    source = np.random.default_rng(0).integers(1, 256, (3, 8, 40_000), np.uint8)
    target = np.zeros_like(source)
    paged = [PagedKV([Layer([OnDevice(layer)]) for layer in array]) for array in (source, target)]
    keys = chain("a", 2)
    assert client.put(keys, [paged[0].blocks([0, 2]), paged[0].blocks([6, 4])]) == 2
    assert client.get_into(keys, [paged[1].blocks([7, 5]), paged[1].blocks([-1, 1])]) == 2
    assert np.array_equal(target[:, [7, 5, 1]], source[:, [0, 2, 4]]) and not target[:, [0, 2, 3, 4, 6]].any()
    assert bytes(client.view(keys)[0]) == source[:, [0, 2]].tobytes()
    print(counter("calls").value, counter("waited_for").value, counter("registrations").value)

    counter("fail_copies").value = 1
    try:
        client.put(chain("b", 1), [OnDevice(source)])
    except kvsidecar.Unavailable as error:
        print("CUDA error" in str(error), client.lookup(chain("b", 1)))
    input()
    client.close()
    print(counter("registrations").value)
"""


@pytest.mark.parametrize(("version", "calls"), [(11, 21), (12, 2), (13, 2)])
def test_device_copies_are_registered_ordered_batched_and_finished_before_the_commit(
    sidecar, tmp_path, version, calls
):
    source = Path(__file__).with_name("cuda_stand_in.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-DCUDA={version}", source, "-o", tmp_path / "libcuda.so.1"], check=True
    )
    with actor(sidecar.socket, SCRIPT, ["env", f"LD_LIBRARY_PATH={tmp_path}"]) as engine:
        assert engine.hear() == f"{calls} 1234 1"
        assert engine.hear() == "True 0"
        eventually(lambda: sidecar.stats()["reservations"] == sidecar.stats()["views"] == 0)
        engine.go_on()
        assert engine.hear() == "0"
