"""What makes two engines, or two requests, differ."""

import json
import shutil
from pathlib import Path

import PIL.Image
from sglang.srt.managers.scheduler import Scheduler

from with_sglang.launches import assert_same, only
from with_sglang.models import PAGE, prompt, save_adapter, save_model, save_vision_model

pytest_plugins = ["with_sglang.launches"]

HIT = 10 * PAGE
LORA = {"enable_lora": True, "lora_backend": "torch_native", "max_lora_rank": 8}
LORA["lora_target_modules"] = ["q_proj", "k_proj", "v_proj"]
REMOTE_CODE = """
from transformers import LlamaConfig

class TinyConfig(LlamaConfig):
    model_type = "tiny"

    def __init__(self, **fields):
        super().__init__(**fields)
        self.rms_norm_eps = {epsilon}
"""


def answer(engine, tokens=None, **request):
    found = engine.generate(tokens or prompt(1), **request)
    engine.flush()
    return found


@only("linker")
def test_an_adapter_counts_as_it_was_loaded_whatever_its_name_and_files_are_now(start, sidecar, tmp_path):
    model, path = save_model(tmp_path / "model"), save_adapter(tmp_path / "adapter", seed=1)
    copy = shutil.copytree(path, tmp_path / "copy")
    with start(model, **LORA, lora_paths=[f"a={path}"]) as engine:
        plain, first = answer(engine), answer(engine, lora_path="a")
        assert first.cached == 0 and first.tokens != plain.tokens

        # The same name and path, and other weights.
        save_adapter(path, seed=2)
        assert_same(answer(engine, lora_path="a"), first, cached=HIT)
        assert engine.call("unload_lora_adapter", lora_name="a").success
        assert engine.call("load_lora_adapter", lora_name="a", lora_path=path).success
        second = answer(engine, lora_path="a")
        assert second.cached == 0 and second.tokens != first.tokens

        assert engine.call("load_lora_adapter", lora_name="b", lora_path=str(copy)).success
        assert_same(answer(engine, lora_path="b"), first, cached=HIT)
    with start(model, **LORA, lora_paths=[f"a={path}"]) as engine:
        assert_same(answer(engine, lora_path="a"), second, cached=HIT)
        assert_same(answer(engine), plain, cached=HIT)
    assert sidecar.stats()["engine_errors"] == 0


@only("linker")
def test_files_that_are_replaced_just_after_the_load_are_not_taken_for_what_was_loaded(
    start, tmp_path, monkeypatch
):
    current, adapter = tmp_path / "current", save_adapter(tmp_path / "adapter", seed=1)
    current.symlink_to(save_model(tmp_path / "old"))
    new, load = save_model(tmp_path / "new", seed=1), Scheduler.init_model_worker

    def load_and_replace(scheduler):
        load(scheduler)
        current.unlink()
        current.symlink_to(new)
        save_adapter(adapter, seed=2)

    # The engines are forked from this process.
    monkeypatch.setattr(Scheduler, "init_model_worker", load_and_replace)
    answers = []
    for _ in range(2):
        with start(str(current), **LORA, lora_paths=[f"a={adapter}"]) as engine:
            answers.append([answer(engine), answer(engine, lora_path="a")])
    for before, after in zip(*answers, strict=True):
        assert after.tokens != before.tokens and after.cached == 0


@only("linker")
def test_an_edit_of_the_models_remote_code_misses(start, tmp_path, monkeypatch):
    model = Path(save_model(tmp_path / "model"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    config = json.loads((model / "config.json").read_text())
    config |= {"model_type": "tiny", "auto_map": {"AutoConfig": "tiny.TinyConfig"}}
    (model / "config.json").write_text(json.dumps(config))

    def run(epsilon):
        (model / "tiny.py").write_text(REMOTE_CODE.format(epsilon=epsilon))
        with start(str(model), trust_remote_code=True) as engine:
            return answer(engine)

    first = run(1e-6)
    assert_same(run(1e-6), first, cached=HIT)
    edited = run(1.0)
    assert edited.cached == 0 and edited.tokens != first.tokens


def test_a_request_that_says_not_to_store_it_is_not_stored_and_still_hits(start, sidecar, tmp_path):
    action = {"action_id": "1", "action_type": "cpu.invalidate", "action_version": "1"}
    hints = {"protocol_version": "1", "message_id": "1", "actions": [action]}
    longer = prompt(1) + prompt(2, 4 * PAGE)
    with start(save_model(tmp_path), share="exact", chunked_prefill_size=4 * PAGE) as engine:
        cold = answer(engine, longer, kv_hints=hints)
        assert sidecar.stats()["chunks"] == 0
        answer(engine)
        assert_same(answer(engine, longer, kv_hints=hints), cold, cached=HIT)
        assert sidecar.stats()["chunks"] == 10


@only("linker")
def test_an_image_counts_by_its_contents_whatever_the_client_calls_it(start, sidecar, tmp_path):
    tokens = save_vision_model(tmp_path)

    def ask(engine, colour, name, **request):
        image = PIL.Image.new("RGB", (112, 112), colour)
        return answer(engine, tokens, image_data=[[image]], mm_hashes=[[name]], **request)

    with start(str(tmp_path), skip_tokenizer_init=False) as engine:
        cold = ask(engine, "blue", "b", cache_salt="cold")
        red = ask(engine, "red", "a")
        assert red.tokens != cold.tokens
        assert_same(ask(engine, "red", "a"), red, cached=5 * PAGE)
        blue = ask(engine, "blue", "a")
        assert blue.tokens == cold.tokens and blue.cached <= 2 * PAGE
    assert sidecar.stats()["engine_errors"] == 0
