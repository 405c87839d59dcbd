"""The scheduler's half of the connector. LMCache's worker half needs a GPU, so a CPU engine stores."""

import dataclasses
import importlib
import itertools
import os
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from engines import lmcache_rig
from engines.lmcache_rig import DOCUMENTED, PROMPT, configure, nothing_is_held
from engines.lmcache_vllm import save_tiny_model, vllm
from kvsidecar.engines.lmcache import KVSidecarBackend
from rigs.harness import eventually

make_worker = lmcache_rig.make_worker
utils = importlib.import_module(f"{lmcache_rig.IN_PROCESS}.integration.vllm.utils")
adapter = importlib.import_module(f"{lmcache_rig.IN_PROCESS}.integration.vllm.vllm_v1_adapter")


CONNECTOR = {
    "kv_connector": "KVSidecarLMCacheConnector",
    "kv_connector_module_path": "kvsidecar.engines.lmcache.connector",
    "kv_role": "kv_both",
}


@pytest.fixture(scope="module")
def vllm_config(tmp_path_factory):
    connector = KVTransferConfig(**CONNECTOR)
    model = save_tiny_model(tmp_path_factory.mktemp("model"))
    arguments = EngineArgs(model, skip_tokenizer_init=True, enforce_eager=True, kv_transfer_config=connector)
    # vLLM sets variables for its workers, which the processes of later tests must not inherit.
    with patch.dict(os.environ):
        yield arguments.create_engine_config()


@pytest.fixture
def make_connector(vllm_config, make_worker, monkeypatch):
    connectors = []

    def make(config):
        # LMCache reads its configuration file once in a process, and keeps the result here.
        monkeypatch.setattr(utils, "_config_instance", config)
        role, caches = KVConnectorRole.SCHEDULER, KVCacheConfig(0, [], [])
        connectors.append(KVConnectorFactory.create_connector(vllm_config, role, caches))
        return connectors[-1]

    yield make
    for connector in connectors:
        connector._lmcache_engine.shutdown()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_vllms_scheduler_asks_the_sidecar_with_no_worker_running(
    make_connector, make_worker, sidecar, asynchronous
):
    config = configure(extra={"kvsidecar.async_lookup": asynchronous})
    connector = make_connector(config)
    metadata = connector._lmcache_engine.lmcache_engine_metadata
    make_worker(config, dataclasses.replace(metadata, role="worker")).store()

    request = Request("request", PROMPT, SamplingParams(), None)
    first, _ = connector.get_num_new_matched_tokens(request, 0)
    assert first == (None if asynchronous else len(PROMPT) - 1)
    assert eventually(lambda: connector.get_num_new_matched_tokens(request, 0)[0]) == len(PROMPT) - 1
    assert sidecar.stats()["pinned_chunks"] == 5
    request.status = RequestStatus.FINISHED_ABORTED
    connector.request_finished(request, [])
    assert nothing_is_held(sidecar)


def test_a_whole_vllm_looks_up_and_generates_with_the_connector(sidecar, tmp_path):
    (tmp_path / "lmcache.yaml").write_text(DOCUMENTED)
    environment = {
        "KVSIDECAR_SOCKET": sidecar.socket,
        "LMCACHE_CONFIG_FILE": str(tmp_path / "lmcache.yaml"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    with vllm(save_tiny_model(tmp_path / "model"), CONNECTOR, tmp_path / "log", **environment) as complete:
        _, tokens = complete(list(range(100, 700)))
    assert (len(tokens), sidecar.stats()["asked_chunks"]) == (16, 2)


def test_a_salt_an_adapter_or_embeddings_keep_a_request_apart(make_connector, make_worker):
    connector, shared = make_connector(configure()), SamplingParams()
    metadata = connector._lmcache_engine.lmcache_engine_metadata
    worker, names = make_worker(configure(), dataclasses.replace(metadata, role="worker")), itertools.count()

    def hits_and_stores(**inputs):
        request = Request(str(next(names)), PROMPT, shared, None, **inputs)
        hit, _ = connector.get_num_new_matched_tokens(request, 0)
        worker.store(request_configs=adapter.extract_request_configs(request.sampling_params))
        return hit > 0

    assert [hits_and_stores(cache_salt=salt) for salt in [None, "a", "b"] * 2] == [False] * 3 + [True] * 3
    for inputs in [
        {"lora_request": LoRARequest("a", 1, "a")},
        {"prompt_embeds": torch.ones(len(PROMPT), 128)},
    ] * 2:
        assert not hits_and_stores(**inputs)


def test_under_another_vllm_connector_the_backend_needs_the_users_word(make_connector, make_worker):
    ours = make_connector(configure())._lmcache_engine.lmcache_engine_metadata
    theirs = dataclasses.replace(ours, role="worker", kv_connector_extra_config={})
    with pytest.raises(ValueError, match=r"LoRA adapter.* KVSidecarLMCacheConnector.*assume_plain_requests"):
        KVSidecarBackend(configure(), theirs, make_worker().backend.loop)
    worker = make_worker(configure(extra={"kvsidecar.assume_plain_requests": True}), theirs)
    assert worker.restores(worker.store())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_layerwise": True}, "cannot report a miss"),
        ({"storage_plugins": None}, "not among its storage_plugins"),
    ],
)
def test_lmcaches_own_client_stays_where_ours_cannot_work(make_connector, caplog, settings, reason):
    connector = make_connector(configure(**settings))
    assert type(connector._lmcache_engine.lookup_client).__name__ == "LMCacheLookupClient"
    assert reason in caplog.text


def test_a_requests_tenant_keeps_it_apart_and_is_charged(make_connector, make_worker, sidecar):
    connector = make_connector(configure())
    metadata = connector._lmcache_engine.lmcache_engine_metadata
    worker = make_worker(configure(), dataclasses.replace(metadata, role="worker"))
    hits = []
    for number, tenant in enumerate(["a@b%c", "b", None] * 2):
        parameters = SamplingParams(extra_args={"kv_transfer_params": {"tenant": tenant}})
        request = Request(str(number), PROMPT, parameters, None)
        hits.append(connector.get_num_new_matched_tokens(request, 0)[0] > 0)
        worker.store(request_configs=adapter.extract_request_configs(request.sampling_params))
    assert hits == [False] * 3 + [True] * 3
    assert {row["name"]: row["chunks"] for row in sidecar.stats()["tenants"]} == {"a@b%c": 5, "b": 5, "": 5}

    parameters = SamplingParams(
        extra_args={"kv_transfer_params": {"lmcache.tag.kvsidecar_tenant": b"b".hex()}}
    )
    connector.get_num_new_matched_tokens(request := Request("tagged", PROMPT, parameters, None), 0)
    assert not adapter.extract_request_configs(request.sampling_params)
