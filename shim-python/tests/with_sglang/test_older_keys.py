"""What keys of versions 1 and 2 stored is read after a proof."""

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvsidecar import keys
from kvsidecar.engines._layer import background
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.files import LoadedFiles
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.writers import Writers
from kvsidecar.engines._older import sglang as older_keys
from kvsidecar.engines.sglang._keys import Keys
from kvsidecar.engines.sglang._others import _load
from kvsidecar.engines.sglang._release import RELEASE
from with_sglang.launches import assert_same, only
from with_sglang.models import PAGE, PAGE_BYTES, prompt, save_model
from with_sglang.pools import hashes

pytest_plugins = ["with_sglang.launches", "with_sglang.pools"]

# By SGLang's release, tenant and version, the start of one page's key as the shim of version 2 derived it.
GOLDEN = {
    "0.5.23": {None: {2: "39603f72f4a375d7", 1: "9a07690221bf0cff"}, "a": {2: "ae3f8599b673e882"}},
    "1.0.1": {None: {2: "c4a2f75379e22d57"}, "a": {2: "b7abaec059e65c1a"}},
}


def write_fixed_model(folder):
    folder.mkdir()
    config = '{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}'
    (folder / "config.json").write_text(config)
    (folder / "model.safetensors").write_bytes(b"weights")


@pytest.fixture
def old_files(monkeypatch):
    """As if the process had started well after the files were written, and had read them by now."""
    monkeypatch.setattr(background, "start", lambda work: background.done(work()))
    monkeypatch.setattr("psutil.Process.create_time", lambda _: float("inf"))


@pytest.mark.parametrize("tenant", [None, "a"])
def test_the_keys_are_those_that_earlier_releases_made(
    configure, closing, old_files, tmp_path, monkeypatch, tenant
):
    monkeypatch.chdir(tmp_path)
    write_fixed_model(tmp_path / "fixed")
    configure(model_path="fixed")
    settings = Settings.read({"tenant": tenant})
    find = older_keys.finder(settings, LoadedFiles(_load(), settings, lambda content: False))
    writers = Writers(closing(EngineClient("fixed", settings)), find)
    pool_format = keys.encode([str(PoolName.KV), "layout", "split"])
    found = {
        writer.version: older_keys.page_keys(root, pool_format, hashes(1))[0].hex()[:16]
        for writer, root in writers.of_request(None)
    }
    assert found == GOLDEN[RELEASE.installed][tenant]


def as_version_2(patch):
    """Makes the engines that are forked from this process store under keys of version 2."""

    roots, finder = [], older_keys.finder

    def find_own_root(*arguments):
        roots.append(finder(*arguments)()[0].root([]))
        return list

    def own(self, version, pool, pages):
        return older_keys.page_keys(roots[0], self.formats[pool], pages)

    patch.setattr(older_keys, "finder", find_own_root)
    patch.setattr(Keys, "own", own)


def test_an_older_writer_is_read_after_one_request_has_proved_it(start, sidecar, old_files, tmp_path):
    model = save_model(tmp_path, "mla")
    longer = prompt(2) + prompt(3, 4 * PAGE)
    # HiCache gives the second rank no pages to compare.
    ranks = 1 if start.is_linker else 2
    with pytest.MonkeyPatch.context() as patch:
        as_version_2(patch)
        with start(model, tp_size=ranks) as engine:
            first, second = engine.generate_all([prompt(1), prompt(2)])
            engine.flush()
    with start(model, tp_size=ranks) as engine:
        assert_same(engine.generate(prompt(1)), first, cached=0)
        engine.flush()
        assert_same(engine.generate(prompt(2)), second, cached=10 * PAGE)
        extended = engine.generate(longer)
        engine.flush()
        assert_same(engine.generate(longer), extended, cached=14 * PAGE)
    assert sidecar.stats()["audits"] == sidecar.stats()["engine_errors"] == 0


@only("linker")
def test_an_older_writer_with_wrong_pages_is_never_read(start, old_files, tmp_path):
    model, put = save_model(tmp_path), EngineClient.put

    def spoiling_put(self, chain, buffers, **options):
        return put(self, chain, [torch.full((PAGE_BYTES // 4,), 3.0) for _ in chain], **options)

    with pytest.MonkeyPatch.context() as patch:
        as_version_2(patch)
        patch.setattr(EngineClient, "put", spoiling_put)
        with start(model) as engine:
            first, second = engine.generate_all([prompt(1), prompt(2)])
            engine.flush()
    with start(model) as engine:
        assert_same(engine.generate(prompt(1)), first, cached=0)
        engine.flush()
        assert_same(engine.generate(prompt(2)), second, cached=0)
        assert_same(engine.generate(prompt(1)), first, cached=10 * PAGE)
