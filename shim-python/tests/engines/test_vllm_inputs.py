"""What a request brings beside its tokens: an adapter, and images."""

import shutil

import pytest
from vllm.lora.request import LoRARequest

from engines import tiny
from engines.vllm_engine import engine

PROMPT = tiny.prompt(0, 300)
LORA = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}
VISION = {"skip_tokenizer_init": False, "load_format": "dummy"}


@pytest.fixture
def llama(tmp_path):
    tiny.model().save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def hit(vllm, *adapter, **options):
    return vllm.hit(PROMPT, tokens=1, lora_request=LoRARequest(*adapter, **options))


def test_an_adapter_is_known_by_the_weights_that_the_workers_hold(sidecar, llama, tmp_path):
    first, second = tiny.write_adapter(tmp_path / "first", 1), tiny.write_adapter(tmp_path / "second", 2)
    with engine(llama, sidecar, events=True, max_loras=2, **LORA) as vllm:
        assert [vllm.hit(PROMPT), hit(vllm, "a", 1, first), hit(vllm, "b", 2, second)] == [0, 0, 0]
        assert hit(vllm, "a", 1, first) == 256
        assert [block["lora_name"] for block in vllm.router.catch_up().values()] == ["a"] * 2
        assert vllm.router.agrees_with_vllm()
        tiny.write_adapter(tmp_path / "first", 3)
        assert hit(vllm, "a", 1, first) == 256, "the workers still have the old weights"
        # vLLM's own cache has the old weights' blocks under this name and path.
        assert vllm.run_warm(PROMPT, tokens=1, lora_request=LoRARequest("a", 3, first))[0][1] == 0
        vllm.settle()
        assert hit(vllm, "b", 2, second) == 256
        # That has pushed the first out, so its files are loaded again.
        tiny.write_adapter(tmp_path / "first", 4)
        assert [hit(vllm, "a", 1, first), hit(vllm, "a", 1, first)] == [0, 256]
        tiny.write_adapter(tmp_path / "first", 3)
        assert hit(vllm, "a", 1, first, load_inplace=True) == 256
        assert vllm.stats()["engine_errors"] == 0


def test_files_that_are_replaced_between_an_adapters_load_and_its_first_request_poison_nothing(
    sidecar, llama, tmp_path
):
    path = tiny.write_adapter(tmp_path / "adapter", 1)
    with engine(llama, sidecar, **LORA) as vllm:
        vllm.llm.llm_engine.add_lora(LoRARequest("a", 1, path))
        tiny.write_adapter(tmp_path / "adapter", 2)
        hit(vllm, "a", 1, path)
    with engine(llama, sidecar, **LORA) as vllm:
        assert hit(vllm, "a", 1, path) == 0
        assert hit(vllm, "another name", 2, tiny.write_adapter(tmp_path / "copy", 1)) == 256


def test_a_restart_with_other_target_modules_misses(sidecar, llama, tmp_path):
    path = tiny.write_adapter(tmp_path / "adapter", 1, ["v_proj", "o_proj"])
    for modules in (["qkv_proj", "o_proj"], ["o_proj"]):
        with engine(llama, sidecar, lora_target_modules=modules, **LORA) as vllm:
            assert [hit(vllm, "a", 1, path), hit(vllm, "a", 1, path)] == [0, 256]


def test_an_image_is_known_by_its_pixels_and_never_by_its_name_or_the_models_folder(
    sidecar, tmp_path, tmp_path_factory
):
    prompt = tiny.write_vision_model(tmp_path)

    def hits(*images):
        return [vllm.hit(prompt(*image), tokens=1) for image in images]

    with engine(tmp_path, sidecar, events=True, **VISION) as vllm:
        assert hits(["red"], ["blue"], ["green", "image-1"], ["red"]) == [0, 128, 128, 384]
        assert [bool(block["extra"]) for block in vllm.router.catch_up().values()] == [False, True, False]
        assert vllm.router.agrees_with_vllm()
    # With no cache of processed images, vLLM's other caches still go by the name.
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "a copy")
    with engine(copy, sidecar, mm_processor_cache_gb=0, **VISION) as vllm:
        assert hits(["yellow", "image-1"], ["blue", "image-3"]) == [128, 384]
        assert hits(["black", "image-1"], ["black"]) == [0, 128]
        # Its encoder's output is now that of other weights.
        vllm.change_weights()
        assert hits(["black"], ["black"], ["white"], ["white"]) == [0, 0, 0, 384]
        vllm.llm.llm_engine.reset_encoder_cache()
        assert hits(["black"], ["black"]) == [128, 384]
    with engine(tmp_path, sidecar, mm_processor_cache_gb=0, enable_prefix_caching=False, **VISION) as vllm:
        assert hits(["red"], ["pink"]) == [384, 128], "vLLM only numbers these images"


@pytest.mark.parametrize("is_on", [False, True])
def test_clients_may_send_embeddings_only_if_the_operator_has_said_so(sidecar, tmp_path, is_on):
    tiny.write_vision_model(tmp_path)
    with engine(tmp_path, sidecar, enable_mm_embeds=is_on, **VISION) as vllm:
        assert vllm.llm.model_config.multimodal_config.enable_mm_embeds == is_on
        assert vllm.llm.model_config.multimodal_config.allow_missing_mm_embeddings == is_on
