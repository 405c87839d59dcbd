"""Stands in for the model runner. It calls the connector where vLLM's V2 runner does."""

import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from rigs.paced.device import DEVICE

STEP_SECONDS = 0.01
# vLLM's loop sleeps for a millisecond after a step that computes nothing.
_EMPTY_STEP = 0.1
_TOKEN = 7


class _Output(Future[ModelRunnerOutput]):
    """The time passes when the engine waits for it."""

    def __init__(self, wait: Callable[[], ModelRunnerOutput]) -> None:
        super().__init__()
        self._wait = wait

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        return self._wait()


class Steps:
    """Its two methods take the place of the executor's."""

    def __init__(self, connector: Any, scheduler: Any) -> None:
        """`connector` is the runner's own wrapper."""
        self._connector = connector
        self._scheduler = scheduler
        self._launched: tuple[SchedulerOutput, float] | None = None
        self._last_output = 0.0

    def execute_model(self, step: SchedulerOutput, non_block: bool) -> Future[ModelRunnerOutput]:
        step.kv_connector_metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        self._connector.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            output, ends = self._connector.no_forward(step), DEVICE.now + _EMPTY_STEP
            return _Output(partial(self._wait, ends, output, None))
        self._connector.pre_forward(step)
        self._launched = step, DEVICE.launch_step()
        self._connector.finish_forward()
        return Future()

    def sample_tokens(self, grammar: object, non_block: bool) -> Future[ModelRunnerOutput]:
        assert self._launched
        step, ends = self._launched
        names = list(step.num_scheduled_tokens)
        tokens = [[] if self._scheduler.requests[name].is_prefill_chunk else [_TOKEN] for name in names]
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens)
        take_results = self._connector.transfer_results_taker()
        output.kv_connector_output = self._connector.post_forward(step.finished_req_ids)

        return _Output(partial(self._wait, ends, output, take_results))

    def _wait(
        self, ends: float, output: ModelRunnerOutput, take_results: Callable[[ModelRunnerOutput], None] | None
    ) -> ModelRunnerOutput:
        """Real time passes too, for the threads and the sidecar that work meanwhile."""
        steps = max(0.0, ends - DEVICE.now)
        time.sleep(max(0.0, self._last_output + steps * STEP_SECONDS - time.monotonic()))
        self._last_output = time.monotonic()
        DEVICE.now += steps
        if take_results:
            take_results(output)
        return output
