"""What must be looked at again when an engine has a new release. None of these starts an engine."""

import ast
import asyncio
import collections
import concurrent.futures
import importlib
import logging
import os
import re
import struct
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.request import Request

import kvsidecar
from kvsidecar.engines._layer.release import Release
from kvsidecar.engines.lmcache import _needs as lmcache_needs
from kvsidecar.engines.lmcache import _release as lmcache_release
from kvsidecar.engines.vllm import KVSidecarConnector, _needs, _release

PACKAGE = Path(kvsidecar.__file__).parent

# The members of vLLM's base class that the connector inherits on purpose, by the reason.
INHERITED = {
    "plumbing": "bind_connector_metadata bind_kv_cache_manager clear_connector_metadata "
    "has_connector_metadata role",
    "replaced by a hook that we have": "get_block_ids_with_load_errors get_finished request_finished "
    "set_xfer_handshake_metadata",
    "for what we say that we do not support": "checkpoint_prepare checkpoint_restore "
    "get_loadable_window_group_ids load_range_alignment register_finished_partial_tail "
    "update_state_after_alloc_for_range",
    "nothing to do then": "finish_forward on_kv_cache_ready reset_capture_state "
    "restore_kv_caches set_host_xfer_buffer_ops",
    "we have none": "build_kv_connector_stats build_prom_metrics get_kv_connector_kv_cache_events "
    "get_kv_connector_stats get_mem_pool_context",
    "the scheduler's half asks the workers itself": "get_handshake_metadata",
    "any layout, allocation and CUDA graph will do": "get_required_kvcache_layout kv_cache_access "
    "requires_piecewise_for_cudagraph supports_sleep_mode",
    "every rank loads every group": "get_finished_count "
    "get_loaded_kv_cache_group_ids get_loaded_kv_cache_group_ids_for_prefix "
    "supports_divergent_local_hybrid_hits",
}


def test_no_default_of_vllms_base_class_speaks_for_the_connector_unread():
    ours = {name for base in KVSidecarConnector.__mro__[:2] for name in vars(base)}
    inherited = {name for name in vars(KVConnectorBase_V1) if not name.startswith("_")} - ours
    assert inherited - set(" ".join(INHERITED.values()).split()) == set()


def test_the_connector_is_taken_to_reach_the_cache_from_its_own_process_only():
    access = getattr(KVSidecarConnector, "kv_cache_access", lambda config: 0)
    assert access(None) == 0


def test_the_installed_releases_have_all_that_the_modules_need():
    _release.RELEASE.check(_needs.NEEDS | _release.GROUP_NEEDS)
    # LMCache's own connector for its server does not import on every vLLM until ours has.
    importlib.import_module("kvsidecar.engines.lmcache._multiprocess")
    for part in ("BACKEND", "LOOKUP", "CONNECTOR", "MP_CONNECTOR", "L2"):
        lmcache_release.RELEASE.check(getattr(lmcache_needs, f"{part}_NEEDS"))


def test_a_vllm_that_lacks_something_is_refused_at_start_up_by_name(monkeypatch, caplog):
    monkeypatch.setattr("kvsidecar.engines.vllm._connector.RELEASE", Release("vLLM", "9.0.0", "0.36.0"))
    monkeypatch.delattr(Request, "num_tokens")
    monkeypatch.delattr(KVConnectorBase_V1, "handle_preemptions")
    with pytest.raises(
        RuntimeError, match=r"vLLM 9\.0\.0: it lacks .*handle_preemptions.*Request\.num_tokens"
    ):
        KVSidecarConnector(None, None, None)
    assert "vLLM 9.0.0 is newer than" in caplog.text


def names_of(files, kinds):
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    return {name for node in nodes for name in kinds(node)}


def defined(node):
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        yield node.attr
    elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper():
        yield ast.unparse(node.targets[0])
    elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
        yield node.target.id


def read(node):
    """An attribute of anything but a module of the standard library or of torch."""
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        root = ast.unparse(node).lstrip("(").split(".")[0]
        if root != "torch" and root not in sys.stdlib_module_names:
            yield node.attr


PLAIN_TYPES = [str, bytes, list, dict, set, range, collections.deque, collections.Counter, struct.Struct]
PLAIN_TYPES += [concurrent.futures.Future, threading.Semaphore, logging.Logger, asyncio.AbstractEventLoop]
PLAIN_TYPES += [re.Pattern, collections.namedtuple("Named", []), Path, os.stat_result]
PLAIN_TYPES += [types.CodeType, types.FrameType, int, collections.OrderedDict, torch.nn.Module()]
PLAIN_TYPES += [torch.Tensor, torch.Size, torch.device, torch.dtype, torch.cuda.Event, torch.cuda]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "lmcache"])
def test_what_a_module_reads_of_its_engine_is_among_what_it_checks_at_start_up(engine):
    folder = PACKAGE / "engines" / engine
    own = [*folder.glob("*.py"), *PACKAGE.glob("*.py*"), *PACKAGE.glob("engines/_*/*.py")]
    # LMCache's connectors are built on parts of vLLM's.
    own += PACKAGE.glob("engines/vllm/*.py") if engine == "lmcache" else []
    known = names_of(own, defined) | {name for kind in PLAIN_TYPES for name in dir(kind)}
    known |= set(
        re.findall(r"\w+", (folder / "_needs.py").read_text() + (folder / "_release.py").read_text())
    )
    assert (
        names_of([*folder.glob("*.py"), *PACKAGE.glob(f"engines/_older/{engine}.py")], read) - known == set()
    )
