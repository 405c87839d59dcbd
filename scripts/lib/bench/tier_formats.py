"""What compression and encryption do to a tier's size and speed, with a real model's KV.

Each figure stands beside that of plain objects in the same rounds. Every byte is checked.
"""

import contextlib
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.timing import fresh_keys, require, timed
from kvsidecar import Client
from rigs import stores
from rigs.harness import Sidecar
from rigs.stores.contents import real_kv
from rigs.tiered import empty_pool, key_file, link_to, start_with, with_options

PROMPTS, CHUNK_TOKENS = 4, 128
POOL = 128 << 20
GIGABIT = 125e6
PLAIN = "plain"
KINDS = ("valkey", "s3", "disk")


@dataclass
class Coding:
    compress: str
    is_encrypted: bool = False


CODINGS = {
    PLAIN: Coding("off"),
    "default": Coding("auto"),
    "compressed": Coding("on"),
    "encrypted": Coding("off", is_encrypted=True),
    "both": Coding("on", is_encrypted=True),
}


def one_round(client: Client, rig: stores.Store, kv: Sequence[bytes], weighs: bool) -> dict[str, float]:
    """The seconds of a write and of a load, and the objects' bytes if it `weighs` them."""
    keys, buffers = fresh_keys(len(kv)), [bytearray(len(chunk)) for chunk in kv]
    write, is_written = timed(lambda: client.put(keys, kv) == len(kv) and client.flush(120))
    require(is_written, "the chunks were not written")
    empty_pool(client)
    load, hits = timed(client.lookup, keys)
    require(
        hits == client.get_into(keys, buffers) == len(kv) and list(map(bytes, buffers)) == kv, "wrong bytes"
    )
    size = sum(len(rig.read(key) or b"") for key in keys) if weighs else 0
    client.remove(keys)
    return {"write": write, "load": load, "size": size}


def report(
    kind: str, kv: Sequence[bytes], bandwidth: float | None, codings: Mapping[str, Coding], rounds: int
) -> None:
    with contextlib.ExitStack() as stack:
        # /tmp is often memory.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        shared = stack.enter_context(stores.make(kind, directory / "store"))
        url = shared.url()
        if bandwidth:
            link, url = link_to(shared, bandwidth=bandwidth)
            stack.enter_context(link)
        readers = {}
        for name, coding in codings.items():
            rig = stack.enter_context(stores.make(kind, directory / name)) if kind == "disk" else shared
            sidecar = stack.enter_context(Sidecar(size=POOL, page_size="64KiB"))
            if coding.is_encrypted:
                sidecar.settings["tier_key_file"] = key_file(directory, "bench")
            own_url = with_options(rig.url() if kind == "disk" else url, compress=coding.compress)
            client = stack.enter_context(
                start_with(sidecar, own_url, tier_deadline="30s").client(timeout=60.0)
            )
            readers[name] = (client, rig)
        results = defaultdict(list)
        for number in range(1 + rounds):
            for name, (client, rig) in readers.items():
                results[name].append(one_round(client, rig, kv, weighs=number == rounds))

    total = sum(map(len, kv))
    title = f"{kind}, {f'{bandwidth * 8e-9:g} Gbit/s' if bandwidth else 'local'}"
    print(f"\n{title:22}{'smaller by':>11}{'write GB/s':>12}{'ratio':>7}{'load GB/s':>12}{'ratio':>7}")
    for name, (_, *own) in results.items():
        cells = f"{total / own[-1]['size']:11.3f}"
        for what in "write", "load":
            ratios = [plain[what] / one[what] for plain, one in zip(results[PLAIN][1:], own, strict=True)]
            cells += f"{total / median(one[what] for one in own) / 1e9:12.3f}{median(ratios):7.2f}"
        print(f"{name:22}{cells}", flush=True)


def main(kinds: Sequence[str] = KINDS) -> None:
    kv = real_kv(PROMPTS, CHUNK_TOKENS)
    print(f"\n{len(kv)} chunks of {len(kv[0]) / 2**20:.1f} MiB of real bf16 KV: medians after a first round")
    for kind in kinds:
        report(kind, kv, None, CODINGS, rounds=7)
        if kind in ("valkey", "s3"):
            report(kind, kv, GIGABIT, {name: CODINGS[name] for name in (PLAIN, "default", "both")}, rounds=3)


if __name__ == "__main__":
    main(sys.argv[1:] or KINDS)
