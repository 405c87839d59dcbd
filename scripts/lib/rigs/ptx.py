"""Prints the gather kernel's PTX, made with NVIDIA's compiler from PyPI. It needs no GPU."""

import ctypes
import os
from pathlib import Path

NVIDIA = Path(os.environ["KVSIDECAR_DEV_NVIDIA"], "nvidia")
SOURCE = Path(__file__).resolve().parents[3] / "shim-python/client/src/cuda/gather.cu"
PTX = SOURCE.with_suffix(".ptx")


def _compile_kernel() -> str:
    """It changes the locale of its process."""
    nvrtc = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.12"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None)
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_70")

    def output(name: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, text)
        return text.value.decode()

    if nvrtc.nvrtcCompileProgram(program, len(options), options):
        raise SystemExit(output("ProgramLog"))
    return output("PTX")


if __name__ == "__main__":
    print(_compile_kernel(), end="")
