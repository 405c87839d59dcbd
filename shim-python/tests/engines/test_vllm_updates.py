"""Weights that change in a running engine, as in reinforcement learning."""

import pkgutil

import pytest
import torch

from engines import tiny
from engines.vllm_engine import always_load, cold, engine, greedy
from rigs import stores
from rigs.harness import Sidecar, eventually
from rigs.tiered import start_with

PROMPT, OTHER = tiny.prompt(0, 300), tiny.prompt(1, 300)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folders of the old weights and of the new, and what each answers to the two prompts."""
    folders = [tmp_path_factory.mktemp(name) for name in ("old", "new")]
    with Sidecar() as unused:
        for seed, folder in enumerate(folders):
            tiny.model(seed=seed).save_pretrained(folder)
        answers = [cold(folder, unused, PROMPT, OTHER) for folder in folders]
    assert answers[0][0] != answers[1][0]
    return folders, answers


def reload(vllm, folder):
    vllm.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def reload_and_reset(vllm, folder):
    reload(vllm, folder)
    assert vllm.llm.reset_prefix_cache()


def reset_and_reload(vllm, folder):
    assert vllm.llm.reset_prefix_cache(reset_connector=True)
    reload(vllm, folder)


def reload_while_asleep(vllm, folder):
    vllm.llm.sleep()
    vllm.llm.wake_up()
    reload(vllm, folder)


def model_of(vllm):
    """As a trainer in the same process reaches it, which the engine does not notice."""
    return vllm.llm.llm_engine.model_executor.driver_worker.model_runner.get_model()


def load_directly(vllm, folder):
    weights = tiny.safetensors.torch.load_file(folder / "model.safetensors")
    model_of(vllm).load_weights(weights.items())


def answer(vllm, prompt):
    (result,) = vllm.run_warm(prompt)
    vllm.settle()
    return result


@pytest.mark.parametrize(
    ("update", "has_own_cache"),
    [
        (reload_and_reset, True),
        (reload, False),
        (reload, True),
        (reset_and_reload, True),
        (reload_while_asleep, True),
        (load_directly, True),
    ],
)
def test_after_an_update_the_engine_is_right_and_so_is_one_with_the_old_weights(
    sidecar, models, update, has_own_cache
):
    (old, new), (before, after) = models
    with engine(old, sidecar, enable_prefix_caching=has_own_cache) as vllm:
        assert answer(vllm, PROMPT) == (before[0], 0)
        update(vllm, new)
        assert [answer(vllm, PROMPT), answer(vllm, OTHER)] == [(after[0], 0), (after[1], 0)]
        assert vllm.llm.reset_prefix_cache(reset_connector=True)
        assert answer(vllm, PROMPT) == (after[0], 256)
    with engine(old, sidecar) as vllm:
        assert [answer(vllm, PROMPT), answer(vllm, OTHER)] == [(before[0], 256), (before[1], 0)]


def test_pods_with_the_same_update_share_again_and_a_third_hits_only_the_old_chunks(
    make_sidecar, models, tmp_path, monkeypatch
):
    (old, new), (before, after) = models
    always_load(monkeypatch)

    def pod(work):
        sidecar = start_with(make_sidecar(), valkey.url())
        with engine(old, sidecar) as vllm, sidecar.client() as client:
            work(vllm)
            assert client.flush()

    def first(vllm):
        answer(vllm, PROMPT)
        reload_and_reset(vllm, new)
        assert [answer(vllm, PROMPT), answer(vllm, OTHER)] == [(after[0], 0), (after[1], 0)]

    def second(vllm):
        reload_and_reset(vllm, new)
        assert [answer(vllm, PROMPT), answer(vllm, OTHER)] == [(after[0], 256), (after[1], 256)]

    def third(vllm):
        assert [answer(vllm, PROMPT), answer(vllm, OTHER)] == [(before[0], 256), (before[1], 0)]

    with stores.make("valkey", tmp_path) as valkey:
        for work in (first, second, third):
            pod(work)


@pytest.mark.parametrize("update", [reload, load_directly])
def test_a_request_that_began_before_an_update_leaves_nothing_for_any_weights(sidecar, models, update):
    (old, new), (_, after) = models
    with engine(old, sidecar, max_num_batched_tokens=100) as vllm:
        core = vllm.llm.llm_engine
        core.add_request("straddling", {"prompt_token_ids": PROMPT}, greedy(2))
        eventually(lambda: core.step() is not None and vllm.scheduler.running)
        assert 0 < vllm.scheduler.running[0].num_computed_tokens < 128
        update(vllm, new)
        eventually(lambda: any(output.finished for output in core.step()))
        vllm.settle()
        assert sidecar.stats()["chunks"] == 0
        assert answer(vllm, PROMPT) == (after[0], 0)


def test_an_answers_chunk_that_awaits_its_check_is_not_cleared_by_taking_the_new_weights(
    sidecar, models, monkeypatch
):
    (old, new), _ = models
    monkeypatch.setattr("kvsidecar.engines._layer.watch.Watch.is_due", lambda watch: False)
    with engine(old, sidecar) as vllm:
        core = vllm.llm.llm_engine
        core.add_request("answering", {"prompt_token_ids": PROMPT[:120]}, greedy(40))
        eventually(core.step)
        load_directly(vllm, new)
        eventually(lambda: core.step() is not None and vllm.worker._checks.first_held() is not None)
        vllm.llm.apply_model(lambda model: None)
        eventually(lambda: any(output.finished for output in core.step()))
        vllm.settle()
        assert sidecar.stats()["chunks"] == 0


def test_calls_sleep_and_a_change_that_is_undone_cost_no_hit(sidecar, models):
    (old, _), (before, _) = models
    with engine(old, sidecar) as vllm:
        answer(vllm, PROMPT)
        vllm.llm.apply_model(lambda model: None)
        vllm.llm.sleep()
        vllm.llm.wake_up()
        assert answer(vllm, PROMPT) == (before[0], 256)
        for cached in (0, 256):
            vllm.llm.apply_model(lambda model: model.model.layers[1].mlp.down_proj.weight.data[3, 5].neg_())
            assert answer(vllm, PROMPT)[1] == cached


def steer(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 1)


def change_an_epsilon(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 0.5


def stretch_the_positions(model):
    for name, buffer in model.named_buffers():
        if name.endswith(("inv_freq", "cos_sin_cache")):
            buffer.mul_(0.5)


@pytest.mark.parametrize("change", [steer, change_an_epsilon, stretch_the_positions])
def test_a_change_of_the_model_that_leaves_its_parameters_alone_is_an_update_too(
    sidecar, models, change, monkeypatch
):
    (old, _), (before, _) = models
    # The engines of one process share their tables of positions.
    monkeypatch.setattr("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", {})
    with engine(old, sidecar) as vllm:
        answer(vllm, PROMPT)
        vllm.llm.apply_model(change)
        (expected,) = vllm.expect(PROMPT)
        assert expected != before[0] and vllm.run(PROMPT) == [(expected, 0)]


@pytest.mark.parametrize("audit", [0, 1])
def test_a_busy_engine_neither_loads_nor_audits_old_chunks_after_an_update_with_no_call(
    sidecar, models, audit
):
    (old, new), (_, after) = models
    with engine(old, sidecar, {"audit": audit}, enable_prefix_caching=False) as vllm:
        answer(vllm, PROMPT)
        core = vllm.llm.llm_engine
        core.add_request("busy", {"prompt_token_ids": [7]}, greedy(100))
        eventually(core.step)
        load_directly(vllm, new)
        core.add_request("hit", {"prompt_token_ids": PROMPT}, greedy(8))
        (output,) = eventually(lambda: [one for one in core.step() if one.finished])
        assert list(output.outputs[0].token_ids) == after[0]
        assert (vllm.stats()["audit_mismatches"], vllm.stats()["hit_tokens"]) == (0, 0)


def test_weights_that_a_cpus_kernel_library_has_taken_are_still_told_apart(sidecar, models, monkeypatch):
    """vLLM's own CPU build does this with oneDNN, which the tests' build lacks."""
    (old, _), _ = models

    def take(layer, remove_weight):
        packed = layer.weight.data.clone()
        layer.cpu_linear = lambda rows, weight, bias: torch.nn.functional.linear(rows, packed, bias)
        if remove_weight:
            layer.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)

    def hit(folder):
        with engine(folder, sidecar) as vllm:
            assert not model_of(vllm).model.layers[0].mlp.down_proj.weight.numel()
            return vllm.hit(PROMPT, tokens=1)

    tuned = tiny.model()
    tuned.model.layers[0].mlp.down_proj.weight.data[7, 7] += 0.01
    tuned.save_pretrained(sidecar.directory / "tuned")
    monkeypatch.setattr("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", take)
    assert [hit(old), hit(sidecar.directory / "tuned"), hit(old)] == [0, 0, 256]


@pytest.mark.slow
def test_a_change_on_one_rank_gives_the_whole_engine_a_new_identity(sidecar, models, ranks):
    (old, _), _ = models

    def negate_on_the_second(worker):
        if worker.rank == 1:
            worker.get_model().model.layers[0].mlp.down_proj.weight.data.neg_()

    with engine(old, sidecar, distributed_executor_backend="mp", tensor_parallel_size=2) as vllm:
        hits = []
        for _ in range(3):
            hits.append(answer(vllm, PROMPT)[1])
            vllm.llm.collective_rpc(negate_on_the_second)
        assert hits == [0, 0, 256]


def test_no_rank_stores_a_step_in_which_another_was_rewritten(sidecar, models, ranks):
    (old, _), (before, _) = models

    def negate_on_the_second(worker):
        if worker.rank == 1:
            worker.get_model().model.layers[0].mlp.down_proj.weight.data.neg_()

    def negate_in_the_next_step(worker):
        def negating(*arguments):
            del worker.execute_model
            negate_on_the_second(worker)
            return worker.execute_model(*arguments)

        worker.execute_model = negating

    with engine(old, sidecar, distributed_executor_backend="mp", tensor_parallel_size=2) as vllm:
        vllm.llm.collective_rpc(negate_in_the_next_step)
        assert answer(vllm, PROMPT)[0] != before[0]
        vllm.llm.collective_rpc(negate_on_the_second)
        assert [vllm.run(PROMPT)[0], vllm.settle(), vllm.run(PROMPT)[0]] == [
            (before[0], 0),
            None,
            (before[0], 256),
        ]


def test_load_balancing_may_move_experts_and_may_not_change_them(sidecar, tmp_path, monkeypatch):
    """vLLM balances only on GPUs, so the test moves the experts of one rank itself."""
    tiny.model("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    with engine(tmp_path, sidecar) as vllm:
        runner = vllm.llm.llm_engine.model_executor.driver_worker.model_runner
        monkeypatch.setattr(runner.vllm_config.parallel_config, "enable_eplb", True)
        experts = [one.data for name, one in runner.get_model().named_parameters() if "w13_weight" in name]
        monkeypatch.setattr(runner.get_model(), "expert_weights", [[one] for one in experts], raising=False)
        weights = pkgutil.resolve_name("kvsidecar.engines.vllm._weights:Weights")(runner.vllm_config, runner)
        checksum = weights.take()
        experts[1].copy_(experts[1].roll(1, 0))
        assert weights.check().passed() and weights.take() == checksum
        experts[1][0].neg_()
        with pytest.raises(Exception, match="its weights have changed"):
            weights.take()


def test_what_a_sibling_brings_from_a_prefiller_is_never_stored(sidecar, models):
    (old, _), _ = models

    def beside_others(ours):
        return {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [ours]},
        }

    with engine(old, sidecar, wrap=beside_others) as vllm:
        vllm.run(PROMPT, transfer={"do_remote_prefill": True})
        vllm.settle()
        assert (sidecar.stats()["chunks"], answer(vllm, PROMPT)[1], sidecar.stats()["chunks"]) == (0, 0, 2)
