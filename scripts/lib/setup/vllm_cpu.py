"""Gives the vLLM wheel, which has GPU kernels only, the CPU kernels of its source distribution.

Runs inside the engines' environment: `unpack VERSION DIR`, then `compile DIR`.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Started first, so that the last core to finish does not wait on one of them.
SLOWEST = ("cpu_attn", "cpu_fused_moe", "fla", "torch_bindings")
# Attention is compiled once for each size of head. These are the sizes that the tests' models have.
HEAD_SIZES = {"HEAD_DIMS_32": [32, 64, 128, 256], "HEAD_DIMS_16": []}


def unpack(version: str, work: Path) -> None:
    from pip._internal.models.index import PyPI

    index = os.environ.get("PIP_INDEX_URL", PyPI.simple_url).rstrip("/") + "/vllm/"
    with urllib.request.urlopen(index) as page:
        link = re.search(rf'href="([^"]*vllm-{re.escape(version)}\.tar\.gz)', page.read().decode())
    if link is None:
        sys.exit(f"{index} lists no source distribution of vLLM {version}")
    archive, _ = urllib.request.urlretrieve(urllib.parse.urljoin(index, link[1]), work / "sdist.tgz")
    with tarfile.open(archive) as tar:
        for member in tar:
            member.name = member.name.partition("/")[2]
            if member.name.startswith(("cmake/", "csrc/", "requirements/")):
                tar.extract(member, work, filter="data")


def drop_onednn(bindings: Path) -> None:
    """oneDNN is not on a package index. Without its operators vLLM uses torch's own linear."""
    text, count = re.subn(
        r"// Quantization\n#if .*?#endif\n", "", bindings.read_text(), count=1, flags=re.DOTALL
    )
    if count != 1:
        sys.exit(f"{bindings} has changed: its oneDNN section was not found")
    bindings.write_text(text)


def generate_attention(generator: Path) -> None:
    text = generator.read_text()
    for name, sizes in HEAD_SIZES.items():
        text = re.sub(rf"(?m)^{name} = \[.*\]$", f"{name} = {sizes}", text)
    generator.write_text(text)
    subprocess.run([sys.executable, generator], cwd=generator.parent, check=True)


def sources(work: Path) -> list[Path]:
    """What vLLM's own build compiles for any processor and for AVX2, less what needs oneDNN."""
    cmake = (work / "cmake/cpu_extension.cmake").read_text()
    names: set[str] = set()
    for variable in ("VLLM_EXT_SRC", "VLLM_EXT_SRC_AVX2"):
        listed = re.search(rf"set\({variable}\s([^)]*)\)", cmake)
        if listed is None:
            sys.exit(f"vLLM's cpu_extension.cmake has changed: it does not set {variable}")
        names.update(re.findall(r'"(csrc/[^"]+\.cpp)"', listed[1]))
    files = [work / name for name in sorted(names) if "dnnl" not in name]
    return sorted(files, key=lambda file: file.stem not in SLOWEST)


def compile_kernels(work: Path) -> None:
    from torch.utils import cpp_extension

    cpu, prefix = work / "csrc/cpu", Path(sys.prefix)
    drop_onednn(cpu / "torch_bindings.cpp")
    generate_attention(cpu / "generate_cpu_attn_dispatch.py")

    compiler = str(prefix / "bin/x86_64-conda-linux-gnu-g++")
    includes = [work / "csrc", prefix / "include", sysconfig.get_path("include")]
    flags = ["-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mf16c", "-mavx2"]
    flags += ["-DVLLM_CPU_EXTENSION", "-DTORCH_EXTENSION_NAME=_C", "-DPy_LIMITED_API=3"]
    flags += [f"-I{path}" for path in includes + cpp_extension.include_paths()]

    # Reading torch's headers takes longer than compiling most of the files.
    header = work / "precompiled.h"
    header.write_text("#include <torch/all.h>\n#include <torch/library.h>\n#include <immintrin.h>\n")
    subprocess.run([compiler, *flags, "-x", "c++-header", header], check=True)

    def compile_one(source: Path) -> Path:
        output = source.with_suffix(".o")
        subprocess.run([compiler, *flags, "-include", header, "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        objects = list(pool.map(compile_one, sources(work)))

    package = Path(sysconfig.get_path("purelib")) / "vllm"
    link = [compiler, "-shared", "-fopenmp", *map(str, objects), "-o", str(package / "_C.abi3.so")]
    for path in [prefix / "lib", *cpp_extension.library_paths()]:
        link += [f"-L{path}", f"-Wl,-rpath,{path}"]
    subprocess.run([*link, "-ltorch", "-ltorch_cpu", "-lc10", "-lnuma"], check=True)
    # vLLM picks a library name by the processor's features. The AVX2 build runs on all of them.
    for alias in ("_C_AVX2.abi3.so", "_C_AVX512.abi3.so"):
        (package / alias).unlink(missing_ok=True)
        (package / alias).symlink_to("_C.abi3.so")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["unpack", version, work]:
            unpack(version, Path(work))
        case ["compile", work]:
            compile_kernels(Path(work))
        case _:
            sys.exit(__doc__)
