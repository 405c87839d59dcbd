"""The requests that are running. Most only decode, and a step does next to nothing for those."""

import time

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from kvsidecar.engines._layer.prefill import PrefillRate
from kvsidecar.engines.vllm._messages import Step
from kvsidecar.engines.vllm._saves import Run, Saves


class Runs:
    def __init__(self, saves: Saves, prefill: PrefillRate) -> None:
        self._saves = saves
        self._prefill = prefill
        self._runs: dict[str, Run] = {}
        # For each, the tokens that it can be given before its saves need planning again.
        self._slack: dict[str, int] = {}
        # For each that is computing its prompt: when it began, and from which token.
        self._prefills: dict[str, tuple[float, int]] = {}

    def get(self, request_id: str) -> Run | None:
        return self._runs.get(request_id)

    def begin(self, run: Run) -> None:
        self._runs[run.request.request_id] = run
        self._slack[run.request.request_id] = 0

    def end(self, request_id: str) -> None:
        self._prefills.pop(request_id, None)
        self._slack.pop(request_id, None)
        if run := self._runs.pop(request_id, None):
            self._saves.end(run)

    def end_preempted(self, output: SchedulerOutput) -> None:
        for request_id in output.preempted_req_ids or ():
            if (run := self.get(request_id)) and run.request.status != RequestStatus.RUNNING:
                self.end(request_id)

    def plan(self, step: Step, output: SchedulerOutput) -> None:
        """Adds the saves and the audits to a step that vLLM has finished scheduling."""
        slack, state = self._slack, output.kv_connector_block_state
        for request_id in (
            slack.keys() & state.boundary_state_offloads if state.boundary_state_offloads else ()
        ):
            slack[request_id] = 0
        for request_id, scheduled in output.num_scheduled_tokens.items():
            left = slack.get(request_id)
            if left is None:
                continue
            if left > scheduled:
                slack[request_id] = left - scheduled
                continue
            run = self._runs[request_id]
            computed = run.request.num_computed_tokens + scheduled
            step.has_prompts |= self._note_prompt(run.request)
            self._saves.plan(run, computed, state, step)
            slack[request_id] = self._saves.slack(run, computed)

    def time_prefills(self) -> None:
        for request_id in list(self._prefills):
            self.time_prefill(self._runs[request_id].request)

    def time_prefill(self, request: Request) -> None:
        """The time takes in the other requests of its steps, as another prompt's would."""
        if request.num_output_tokens and (began := self._prefills.pop(request.request_id, None)):
            self._prefill.record(request.num_prompt_tokens - began[1], time.monotonic() - began[0])

    def _note_prompt(self, request: Request) -> bool:
        """Returns whether the step computes some of its prompt."""
        if not request.num_output_tokens and not request.num_output_placeholders:
            self._prefills.setdefault(request.request_id, (time.monotonic(), request.num_computed_tokens))
        return bool(request.num_computed_tokens < request.num_prompt_tokens)
