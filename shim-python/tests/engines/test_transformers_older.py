"""Chunks under keys of versions 1 and 2 are hit after a proof."""

import pytest
import torch

from engines import test_transformers_identity, tiny
from engines.test_transformers_identity import OPTIONS, flip_signs

connect = test_transformers_identity.connect

PROMPT = torch.arange(10, 50)[None]
# The key of the prompt's one chunk, as the releases stored it: by version, tenant and salt.
KEYS = {
    (1, None, None): "ffa7164a515aadb48890df1ae5757d8fdfdd5e54ef8ccc8b374197e5261d796a",
    (1, None, "salt"): "c4f24c1ce165f076e9b9c9b8e651b34daa9db8e31e13b9edb2016e1533a3d352",
    (2, None, None): "354e49cf31df56294ff9c243185a846e00b5caf0decb06dfa1a06c4c0e61f33e",
    (2, None, "salt"): "4d22ac1e1438bdd16f1692b4d7ac8486f1af63e0162d1a3cba908bd6862d22a0",
    (2, "a", None): "9f5bc45e4dd85e3fef60363229e3e724ae7ab562fc691367dcbf3f6ea6fb3a73",
}


def fixed_model():
    """Its weights and the text of its configuration are the same in any release of transformers."""
    model = tiny.model()
    for number, weight in enumerate(model.parameters()):
        values = (torch.arange(weight.numel()) + number) ** 2 % 1021
        weight.data.copy_((values.view_as(weight) - 510) / 2048)
    model.config.to_dict = lambda: {"_name_or_path": "a/folder", "hidden_size": 128}
    return model


def store(cache, model, key):
    prefixes = cache._prefixes
    row = type(prefixes.runner)(model).advance(prefixes.runner.sample.blank(0), PROMPT[0, :32].tolist())
    assert prefixes.format.save_chain([bytes.fromhex(key)], row) == 1


def restored(model, cache, **options):
    past = cache.restore(PROMPT, **options)
    output = model.generate(PROMPT, past_key_values=past, **OPTIONS)
    assert torch.equal(output, model.generate(PROMPT, **OPTIONS))
    return past.restored_tokens[0]


@pytest.mark.parametrize(("version", "tenant", "salt"), KEYS)
def test_the_first_hit_is_computed_as_a_proof_and_the_next_is_loaded(connect, version, tenant, salt):
    model = fixed_model()
    store(connect(model, tenant=tenant), model, KEYS[version, tenant, salt])
    cache = connect(model, tenant=tenant)
    assert [restored(model, cache, salt=salt) for _ in range(2)] == [0, 32]
    assert cache._client.stats()["audits"] == 0
    other = connect(model, tenant="b")
    assert [restored(model, other, salt=salt) for _ in range(2)] == [0, 0]


def test_chunks_that_fail_the_proof_are_never_loaded(connect, caplog):
    model = fixed_model()
    cache = connect(model)
    store(cache, tiny.model(), KEYS[2, None, None])
    assert [restored(model, cache) for _ in range(2)] == [0, 0]
    assert "does not read the chunks of keys of version 2" in caplog.text


def test_they_are_not_read_after_a_change_in_place_or_when_turned_off(connect, monkeypatch):
    model = fixed_model()
    cache = connect(model)
    store(cache, model, KEYS[2, None, None])
    assert [restored(model, cache) for _ in range(2)] == [0, 32]
    flip_signs(model)
    assert restored(model, cache) == 0
    monkeypatch.setenv("KVSIDECAR_OLDER_KEYS", "false")
    model = fixed_model()
    cache = connect(model)
    assert [restored(model, cache) for _ in range(2)] == [0, 0]
