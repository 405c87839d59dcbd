"""How the engine layer tells weights apart, and what a reset does to the keys."""

import pytest

from kvsidecar import keys
from kvsidecar.engines._layer import weights
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace, Resets
from kvsidecar.engines._layer.settings import Settings
from rigs.harness import eventually

IDENTITY = keys.Identity("model", "abc", "float16", [[8, 16, 128]], 16)


@pytest.mark.parametrize("read_whole", [1 << 30, 0])
def test_new_weights_under_the_same_path_have_another_fingerprint(tmp_path, monkeypatch, read_whole):
    monkeypatch.setattr(weights, "_WHOLE_BYTES", read_whole)
    (tmp_path / "config.json").write_text("{}")
    assert weights.of_adapter(str(tmp_path)) is None
    (tmp_path / "model.safetensors").write_bytes(bytes(100_000))
    before = weights.of_adapter(str(tmp_path))
    (tmp_path / "notes.txt").write_text("no weights")
    assert weights.of_adapter(str(tmp_path)) == before
    (tmp_path / "model.safetensors").write_bytes(bytes(99_999) + b"\1")
    assert weights.of_adapter(str(tmp_path)) != before


def test_a_model_known_only_by_name_gets_a_warning(caplog):
    assert weights.of_model("nobody/nothing", "v2") == "v2"
    assert "only its name" in caplog.text


@pytest.mark.parametrize("sidecar_is_up", [True, False])
def test_after_a_reset_nothing_older_is_seen_even_after_restarts(sidecar, sidecar_is_up):
    def new_engines_root(model="m" * 1000):
        with EngineClient(model, Settings(sidecar.socket), strict=True) as client:
            return Namespace(client, IDENTITY).root()

    with EngineClient("m" * 1000, Settings(sidecar.socket, timeout=0.5)) as client:
        engine = Namespace(client, IDENTITY)
        before = eventually(engine.root)
        assert before == new_engines_root()
        if not sidecar_is_up:
            sidecar.stop()
        engine.reset()
        assert engine.root() != before
        if not sidecar_is_up:
            sidecar.start()
        after = eventually(lambda: (root := new_engines_root()) != before and root)
    assert after != engine.root(), (
        "a new engine has the weights on disk, not those that were changed in place"
    )
    sidecar.restart()
    assert (new_engines_root(), new_engines_root("another model")) == (after, before)


def test_ranks_cache_nothing_while_the_weights_change_and_agree_on_new_keys_afterwards(client):
    launches = [Resets("ours"), Resets("ours"), Resets("another engine")]
    ranks = [Namespace(client, IDENTITY, resets=resets) for resets in launches]
    (before,) = {rank.root() for rank in ranks}
    for resets in launches:
        resets.begin()
    assert [rank.root() for rank in ranks] == [None] * 3
    for resets in launches:
        resets.end()
    first, second, stranger = (rank.root() for rank in ranks)
    assert first == second and len({None, before, first, stranger}) == 4
