"""Weights that change in a running engine."""

import threading
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop

from kvsidecar.engines._layer.ranks import Ranks
from kvsidecar.engines.sglang._pages import Pages
from kvsidecar.engines.sglang._updates import Updates
from kvsidecar.engines.sglang._weights import Share
from rigs.harness import eventually
from with_sglang.cpu import CONNECTORS, Engine
from with_sglang.launches import assert_same, only
from with_sglang.models import PAGE, prompt, save_model

pytest_plugins = ["with_sglang.launches"]

HIT = 10 * PAGE
FIRST, SECOND = prompt(1), prompt(2)
LONGER = FIRST + prompt(3, 4 * PAGE)
CHANGED = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models, and the answers of an engine with no cache. Of two ranks, only the second's differ."""
    old, new = (tmp_path_factory.mktemp(name) for name in ("old", "new"))
    save_model(old)
    save_model(new)
    tensors = load_file(old / "model.safetensors")
    tensors[CHANGED][:, 64:] *= -1
    save_file(tensors, new / "model.safetensors")
    with Engine(model_path=str(old), disable_radix_cache=True) as engine:
        before = engine.generate_all([FIRST, SECOND, LONGER])
        # SGLang answers before it is idle, and an update fails until then.
        engine.flush()
        assert engine.call("update_weights_from_disk", model_path=str(new))[0]
        after = engine.generate_all([FIRST, SECOND, LONGER])
    assert all(one.tokens != other.tokens for one, other in zip(before, after, strict=True))
    return SimpleNamespace(old=str(old), new=str(new), before=before, after=after)


@pytest.fixture
def rewrite(monkeypatch):
    """Turns either model into the other as a trainer would, through a call that is meant only to read."""

    def flip(worker, request):
        parallel = get_parallel()
        weight = worker.model_runner.model.get_parameter(CHANGED).data
        if parallel.tp_rank == parallel.tp_size - 1:
            weight[:, -64:] *= -1

    # The ranks are forked from this process.
    monkeypatch.setattr(TpModelWorker, "get_weights_by_name", flip)
    return lambda engine: engine.call("get_weights_by_name", name=CHANGED)


def check(engine, tokens, expected, cached):
    assert_same(engine.generate(tokens), expected, cached)
    engine.flush()


def update(engine, model, **options):
    assert engine.call("update_weights_from_disk", model_path=model, **options)[0]


def test_replicas_share_by_the_weights_that_they_have_now(start, models, sidecar):
    with start(models.old) as first, start(models.old, max_running_requests=3, random_seed=7) as second:
        check(first, FIRST, models.before[0], cached=0)
        update(first, models.new)
        check(first, FIRST, models.after[0], cached=0)
        check(second, FIRST, models.before[0], cached=HIT)
        update(second, models.new)
        check(second, FIRST, models.after[0], cached=HIT)
        update(first, models.old)
        check(first, FIRST, models.before[0], cached=HIT)

        # SGLang now goes on from the old weights' pages, and what it builds on them is right for neither.
        first.generate(FIRST)
        first.call("begin_weight_update")
        tensor = load_file(f"{models.new}/model.safetensors")[CHANGED]
        first.update_tensor(CHANGED, tensor, flush_cache=False)
        first.call("end_weight_update")
        assert first.generate(LONGER).cached == HIT
        first.flush()
        check(second, LONGER, models.after[2], cached=HIT)
        check(first, LONGER, models.after[2], cached=14 * PAGE)
    assert sidecar.stats()["engine_errors"] == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_tensors_that_are_rewritten_directly_give_a_new_identity(start, models, rewrite, sidecar, ranks):
    with start(models.old, tp_size=ranks) as engine:
        check(engine, FIRST, models.before[0], cached=0)
        rewrite(engine)
        check(engine, FIRST, models.after[0], cached=0)
        check(engine, FIRST, models.after[0], cached=HIT)

        # With no flush between, no rank may store this under the weights that the engine had before.
        engine.generate(prompt(4))
        rewrite(engine)
        check(engine, SECOND, models.before[1], cached=0)
        check(engine, FIRST, models.before[0], cached=HIT)
        rewrite(engine)
        check(engine, SECOND, models.after[1], cached=0)
        check(engine, SECOND, models.after[1], cached=HIT)
    assert sidecar.stats()["engine_errors"] == 0


def test_no_rank_stores_a_step_in_which_another_was_rewritten(start, models, rewrite, tmp_path, monkeypatch):
    armed, decided = tmp_path / "armed", tmp_path / "the first rank has decided"
    forward, confirm = TpModelWorker.forward_batch_generation, Pages.confirm

    def rewriting(worker, *arguments, **more):
        """The check before the step has passed."""
        if armed.exists():
            worker.get_weights_by_name(None)
        return forward(worker, *arguments, **more)

    def in_turn(pages, keys):
        if get_parallel().tp_rank:
            eventually(decided.exists)
        is_confirmed = confirm(pages, keys)
        decided.touch()
        return is_confirmed

    monkeypatch.setattr(TpModelWorker, "forward_batch_generation", rewriting)
    monkeypatch.setattr(Pages, "confirm", in_turn)
    with start(models.old, tp_size=2) as engine:
        armed.touch()
        engine.call("generate", input_ids=FIRST, sampling_params={"max_new_tokens": 1})
        eventually(decided.exists)
        armed.unlink()
        engine.flush()
        rewrite(engine)
        check(engine, FIRST, models.before[0], cached=0)
        check(engine, FIRST, models.before[0], cached=HIT)


def test_a_check_on_another_thread_begins_no_round():
    """A rank that began one alone would no longer hear of the others' rewrites."""
    checking, may_end, taken = threading.Event(), threading.Event(), []
    weights = SimpleNamespace(
        take=lambda: taken.append(1) or Share("weights", []),
        are_unchanged=lambda: checking.set() or may_end.wait(),
    )
    updates = Updates(weights, Ranks(), "", patience=5)
    updates.follow()
    threads = [threading.Thread(target=work) for work in (updates.check, updates.follow)]
    threads[0].start()
    checking.wait()
    threads[1].start()
    threads[1].join(1)
    may_end.set()
    for thread in threads:
        thread.join()
    assert len(taken) == 1


@only("hicache")
def test_the_first_stage_of_a_pipeline_is_in_the_identity_of_the_second(start, models):
    with start(models.old, pp_size=2) as engine:
        check(engine, FIRST, models.before[0], cached=0)
        update(engine, models.new)
        check(engine, FIRST, models.after[0], cached=0)
        check(engine, FIRST, models.after[0], cached=HIT)


@only("linker")
def test_experts_that_load_balancing_moves_do_not_cost_the_cache(start, tmp_path, monkeypatch):
    def placement(worker, request):
        return get_global_expert_location_metadata().physical_to_logical_map_cpu.tolist()

    def without_others(layer, rows, choices, *arguments):
        """SGLang's plain kernel cannot leave out another rank's experts, which are numbered -1."""
        weights = choices.topk_weights * (choices.topk_ids >= 0)
        columns = zip(weights.split(1, dim=1), choices.topk_ids.clamp(min=0).split(1, dim=1), strict=True)
        return sum(forward(layer, rows, (*column, None), *arguments) for column in columns)

    forward = fused_moe_native.moe_forward_native
    monkeypatch.setattr(fused_moe_native, "moe_forward_native", without_others)
    monkeypatch.setattr("torch.cpu.empty_cache", lambda: None, raising=False)
    monkeypatch.setattr(type(current_platform), "get_device", lambda *_: "cpu")
    monkeypatch.setattr(TpModelWorker, "get_weights_by_name", placement)
    balancing = {
        "enable_eplb": True,
        "eplb_rebalance_num_iterations": 5,
        "expert_distribution_recorder_buffer_size": 5,
    }
    with start(save_model(tmp_path, "moe"), tp_size=2, ep_size=2, **balancing) as engine:
        launched = engine.call("get_weights_by_name", name="")
        cold = engine.generate(FIRST)
        engine.flush()
        assert engine.call("get_weights_by_name", name="") != launched
        check(engine, FIRST, cold, cached=HIT)


@only("linker")
def test_weights_are_not_read_while_their_memory_is_released(start, models, tmp_path, monkeypatch):
    from kvsidecar.engines._layer import watch

    released, read = tmp_path / "released", tmp_path / "read while released"

    def spy(name):
        method = getattr(watch.Watch, name)

        def spying(*arguments):
            if released.exists():
                read.touch()
            return method(*arguments)

        monkeypatch.setattr(watch.Watch, name, spying)

    # A CPU keeps its memory, so the adapter only tells when it would be gone.
    monkeypatch.setattr(_TorchMemorySaverAdapterNoop, "pause", lambda _, tag: released.touch())
    monkeypatch.setattr(_TorchMemorySaverAdapterNoop, "resume", lambda _, tag: released.unlink())
    spy("__init__")
    spy("check")
    with start(models.old) as engine:
        check(engine, FIRST, models.before[0], cached=0)
        engine.call("release_memory_occupation", tags=["weights"])
        engine.flush()
        engine.flush()
        assert released.exists()
        engine.call("resume_memory_occupation", tags=["weights"])
        check(engine, FIRST, models.before[0], cached=HIT)
    assert not read.exists()


@only("hicache")
def test_a_backend_that_is_attached_later_goes_by_the_weights_of_that_time(start, models, rewrite):
    options = CONNECTORS["hicache"]
    backend = {
        name: options[name] for name in ("hicache_storage_backend", "hicache_storage_backend_extra_config")
    }
    with start(models.new) as engine:
        check(engine, FIRST, models.after[0], cached=0)
    with Engine(model_path=models.old, **options | dict.fromkeys(backend)) as engine:
        engine.generate(FIRST)
        rewrite(engine)
        engine.attach(*backend.values())
        check(engine, FIRST, models.after[0], cached=HIT)
