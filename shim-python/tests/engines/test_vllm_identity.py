"""Engines share when they compute with the same things, whatever their names and their sources."""

import hashlib
import json
import os
import shutil
import time

import boto3
import pytest
import tensorizer
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl as Backend
from vllm.v1.worker.cpu_worker import CPUWorker

from engines import tiny
from engines.vllm_engine import cold, engine
from kvsidecar.engines._layer import digests
from rigs import stores
from rigs.stores import s3

PROMPT = tiny.prompt(0, 300)


@pytest.fixture
def base(tmp_path):
    tiny.model().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def tuned(tmp_path):
    tiny.model(seed=1).save_pretrained(tmp_path / "tuned")
    return tmp_path / "tuned"


@pytest.fixture
def ask(sidecar):
    def ask(model, settings=None, **options):
        with engine(model, sidecar, settings, **options) as vllm:
            (result,) = vllm.run(PROMPT)
            vllm.settle()
            assert vllm.stats()["engine_errors"] == 0
        return result

    return ask


def test_weights_from_s3_share_with_a_folder_and_a_new_checkpoint_under_the_prefix_misses(
    ask, sidecar, base, tuned, tmp_path, monkeypatch
):
    (expected,) = cold(tuned, sidecar, PROMPT)
    with stores.make("s3", tmp_path) as store:
        settings = {name.upper(): value for name, value in s3.WRITER.items()}
        settings |= {"ENDPOINT_URL": store.endpoint, "DEFAULT_REGION": "us-east-1"}
        for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "0")
        monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path / "assets"))

        def ask_after_uploading(folder):
            for file in folder.iterdir():
                boto3.client("s3").put_object(
                    Bucket=s3.BUCKET, Key=f"model/{file.name}", Body=file.read_bytes()
                )
            return ask(f"s3://{s3.BUCKET}/model", load_format="runai_streamer")

        tokens, _ = ask_after_uploading(base)
        assert ask_after_uploading(tuned) == (expected, 0)
    assert [ask(base), ask(tuned)] == [(tokens, 256), (expected, 256)]


def test_a_tensorized_fine_tune_misses_the_base_model_and_shares_with_its_own_folder(
    ask, sidecar, base, tuned
):
    file = str(tuned.parent / "model.tensors")
    serializer = tensorizer.TensorSerializer(file)
    serializer.write_state_dict(tiny.model(seed=1).state_dict())
    serializer.close()
    (expected,) = cold(tuned, sidecar, PROMPT)
    ask(base)
    loader = {"load_format": "tensorizer", "model_loader_extra_config": {"tensorizer_uri": file}}
    assert [ask(base, **loader), ask(tuned)] == [(expected, 0), (expected, 256)]


def test_a_link_that_moves_after_the_load_leaves_each_model_its_own_chunks(
    ask, sidecar, base, tuned, monkeypatch
):
    (expected,) = cold(tuned, sidecar, PROMPT)
    current, load = base.parent / "current", CPUWorker.load_model
    current.symlink_to(base)

    def load_and_move(*arguments, **options):
        load(*arguments, **options)
        current.unlink()
        current.symlink_to(tuned)

    with monkeypatch.context() as patch:
        patch.setattr(CPUWorker, "load_model", load_and_move)
        tokens, _ = ask(current)
    assert [ask(current), ask(base)] == [(expected, 0), (tokens, 256)]


def flip_a_heads_signs(weight):
    weight[:64] *= -1


def reverse_the_columns(weight):
    weight[:] = weight.flip(1)


@pytest.mark.parametrize("change", [flip_a_heads_signs, reverse_the_columns])
def test_weights_with_the_same_sums_are_told_apart(sidecar, base, change):
    with engine(base, sidecar) as vllm:
        assert vllm.hit(PROMPT) == 0
        vllm.llm.apply_model(lambda model: change(model.model.layers[0].self_attn.qkv_proj.weight.data[128:]))
        assert vllm.llm.reset_prefix_cache(reset_connector=True)
        (expected,) = vllm.expect(PROMPT)
        assert vllm.run(PROMPT) == [(expected, 0)]


def test_launches_that_differ_in_port_memory_batch_limits_role_or_rank_share(ask, base, monkeypatch):
    tokens, _ = ask(base, role="kv_producer")
    monkeypatch.setenv("VLLM_PORT", "29871")
    monkeypatch.setenv("VLLM_SERVICE_PORT_HTTP", "8000")
    monkeypatch.setenv("VLLM_DP_RANK_LOCAL", "0")
    limits = {
        "max_num_seqs": 3,
        "max_num_batched_tokens": 200,
        "max_model_len": 512,
        "async_scheduling": False,
    }
    memory = {
        "kv_cache_memory_bytes": 32 << 20,
        "gpu_memory_utilization": 0.04,
        "enable_prefix_caching": False,
    }
    assert ask(base, role="kv_consumer", seed=7, events=True, **limits, **memory) == (tokens, 256)


def test_a_variable_or_an_option_that_nobody_has_heard_of_misses_and_is_named(
    ask, sidecar, base, monkeypatch
):
    ask(base)
    assert ask(base, additional_config={"new": True})[1] == 0
    monkeypatch.setenv("VLLM_SOMETHING_NEW", "1")
    with engine(base, sidecar) as vllm:
        assert vllm.hit(PROMPT) == 0
        assert "VLLM_SOMETHING_NEW" in {mismatch["field"] for mismatch in vllm.stats()["mismatches"]}


def test_a_backend_that_packs_its_blocks_in_another_order_misses(ask, base, monkeypatch):
    ask(base)
    update = Backend.do_kv_cache_update
    monkeypatch.setattr(Backend, "do_kv_cache_update", lambda *given: update(*given[:-1], given[-1] ^ 1))
    assert ask(base)[1] == 0


REMOTE_CODE = """
from transformers import LlamaModel

from .helpers import scale


class ScaledModel(LlamaModel):
    def __init__(self, config):
        super().__init__(config)

    def forward(self, input_ids=None, inputs_embeds=None, position_ids=None, **options):
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return super().forward(inputs_embeds=scale(embeddings), position_ids=position_ids, **options)
"""


def test_an_edit_of_the_models_remote_code_misses_and_a_copy_of_it_hits(
    ask, sidecar, base, tmp_path, remote_code
):
    config = json.loads((base / "config.json").read_text())
    config |= {"architectures": ["ScaledForCausalLM"], "auto_map": {"AutoModel": "scaled.ScaledModel"}}
    (base / "config.json").write_text(json.dumps(config))
    (base / "scaled.py").write_text(REMOTE_CODE)
    (base / "helpers.py").write_text("def scale(embeddings):\n    return embeddings\n")
    options = {"trust_remote_code": True, "model_impl": "transformers"}
    tokens, _ = ask(base, **options)
    copy = shutil.copytree(base, tmp_path / "copy")
    assert ask(copy, **options) == (tokens, 256)
    edited = shutil.copytree(base, tmp_path / "edited")
    (edited / "helpers.py").write_text("def scale(embeddings):\n    return -embeddings\n")
    (expected,) = cold(edited, sidecar, PROMPT, **options)
    assert expected != tokens and ask(edited, **options) == (expected, 0)


def test_a_request_cannot_leave_its_engines_tenant(make_sidecar, base):
    sidecar = make_sidecar(quota="trial=0").start()

    def hits(engines, *named):
        with engine(base, sidecar, {"tenant": engines}) as vllm:
            return [vllm.hit(PROMPT, tokens=1, transfer={"tenant": name}) for name in named]

    assert hits("team", None, "team", "ann", "ann") == [0, 256, 0, 256]
    assert hits("trial", "team", "ann", "ann") == [0, 0, 0]
    assert hits(None, "team", "ann") == [256, 0]
    chunks = {row["name"]: row["chunks"] for row in sidecar.stats()["tenants"] if row["chunks"]}
    assert chunks == {"team": 4, "ann": 2}


def test_a_remounted_download_is_not_read_and_its_engine_has_the_family_of_the_first(
    sidecar, base, monkeypatch
):
    digest = hashlib.sha256((base / "model.safetensors").read_bytes()).hexdigest()
    note = base / ".cache/huggingface/download/model.safetensors.metadata"
    note.parent.mkdir(parents=True)
    note.write_text(f"{'c' * 40}\n{digest}\n{time.time()}\n")
    reads, read, load = [], digests.read, CPUWorker.load_model
    monkeypatch.setattr(digests, "_REMEMBERED_BYTES", 1 << 16)
    monkeypatch.setattr(digests, "read", lambda file: reads.append(file.name) or read(file))

    def family():
        with engine(base, sidecar, {"share": None, "older_keys": False}) as vllm:
            half = vllm.scheduler.connector._scheduler
            half.family.wait()
            return half.family._slots

    def load_and_remount(*arguments, **more):
        load(*arguments, **more)
        for path in base, *base.rglob("*"):
            os.lchown(path, -1, path.stat().st_gid)

    first = family()
    (base / "training_args.bin").write_text("no weights")
    monkeypatch.setattr(CPUWorker, "load_model", load_and_remount)
    assert family() == first != [] and set(reads) == {"config.json"}
