"""Decides what to save of a running request, and when, and holds the blocks for it.

The chain is saved as it grows. A prefix's end, its states and windows, is saved only where a later request is
likely to go on: where the prompt ends, where the answer ends, and where this request left a chain that others
have stored. The engine soon reuses those blocks, so each end is taken in the step that reaches it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm.v1.core.sched.output import KVConnectorBlockState
from vllm.v1.request import Request, RequestStatus

from kvsidecar.engines.vllm._audits import Auditor
from kvsidecar.engines.vllm._chains import Chain
from kvsidecar.engines.vllm._events import Reporter
from kvsidecar.engines.vllm._formats import BlockIds, End
from kvsidecar.engines.vllm._held import HeldBlocks
from kvsidecar.engines.vllm._hits import Found
from kvsidecar.engines.vllm._messages import Step
from kvsidecar.engines.vllm._paging import Paging

# A request that ends in another way may have blocks that were never filled.
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class Run:
    """A request from its admission until it ends or is preempted. Prefixes are counted in chunks."""

    request: Request
    chain: Chain
    local_tokens: int
    hit: int
    """The prefix that the sidecar could serve."""
    prompt_end: int
    audited: Found | None
    """A hit that was not loaded, and is to be compared with what the request computes."""
    passed: int
    """The ends up to this one have been dealt with."""
    admitted_tokens: int
    owed_tokens: int
    """For a prefiller: the leading tokens that the decoder is to get."""
    stored_tokens: int = 0
    """How many of those are stored or on their way, with all that a hit there needs."""
    has_saved_prompt_end: bool = False
    answer_ends: dict[int, End] = field(default_factory=dict)
    """The latest ends of the answer, with their blocks held, since any may turn out to be the last."""


class Saves:
    def __init__(
        self, paging: Paging, held: HeldBlocks, auditor: Auditor, is_producer: bool, retention: int | None
    ) -> None:
        self._paging = paging
        self._held = held
        self._auditor = auditor
        self._is_producer = is_producer
        self._retention = retention
        self.reporter: Reporter | None = None

    def plan(self, run: Run, computed: int, state: KVConnectorBlockState, step: Step) -> None:
        """For a request that has `computed` tokens after this step. Some of those may be drafts."""
        if run.chain.format.sides or run.audited:
            self._plan_chunks_and_ends(run, computed, state, step)
        else:
            self._plan_chunks(run, computed, state, step)
        if computed >= run.owed_tokens > 0:
            self._plan_tail(run, state.get_block_ids(run.request.request_id), step)
            run.owed_tokens = 0

    def slack(self, run: Run, computed: int) -> int:
        """How many tokens after `computed` a request must be given before `plan` can have more to do."""
        reached, rest = divmod(computed, self._paging.chunk_tokens)
        is_busy = computed < run.admitted_tokens or run.passed < reached or len(run.answer_ends) > 1
        return 0 if is_busy else self._paging.chunk_tokens - rest

    def finish(self, run: Run, blocks: BlockIds, step: Step) -> None:
        """With asynchronous scheduling, a request's last token was not known when its step was planned."""
        request = run.request
        # vLLM's front end aborts a request when it sees a stop string.
        was_answering = request.status == RequestStatus.FINISHED_ABORTED and run.answer_ends
        if request.status in _COMPLETED or was_answering:
            known = self._settled(run)
            run.chain.extend(request, known)
            self._save(run, known, blocks, [run.answer_ends[known]] if known in run.answer_ends else [], step)

    def end(self, run: Run) -> None:
        for prefix in list(run.answer_ends):
            self._drop_answer_end(run, prefix)

    def _plan_tail(self, run: Run, blocks: BlockIds, step: Step) -> None:
        chain = run.chain
        has_end = not chain.format.sides or run.hit >= run.prompt_end or run.has_saved_prompt_end
        if not chain.may_store(run.owed_tokens) or not has_end:
            return
        run.stored_tokens = run.prompt_end * self._paging.chunk_tokens
        if tail := chain.tail(run.request, run.owed_tokens):
            chunks = chain.format.of_tail(tail, blocks, tail.tokens, is_save=True)
            chunks.tenant = chain.tenant
            if not chunks.has_gap():
                step.saves[self._held.hold(list(dict.fromkeys(chunks.block_ids())))] = [chunks]
                run.stored_tokens = run.owed_tokens

    def _plan_chunks(self, run: Run, computed: int, state: KVConnectorBlockState, step: Step) -> None:
        known = run.chain.count_known(run.request, computed)
        if known > run.passed:
            run.chain.extend(run.request, known)
            run.passed = known
            self._save(run, known, state.get_block_ids(run.request.request_id), [], step)

    def _plan_chunks_and_ends(
        self, run: Run, computed: int, state: KVConnectorBlockState, step: Step
    ) -> None:
        request, chain = run.request, run.chain
        known = chain.count_known(request, computed)
        offers = self._offers(state.boundary_state_offloads.get(request.request_id, ()), known)
        reached = computed // self._paging.chunk_tokens
        if known <= run.passed and not offers and not self._is_new_answer_end(run, reached):
            self._drop_older_answer_ends(run)
            return

        blocks = state.get_block_ids(request.request_id)
        chain.extend(request, known)
        ends = self._ends(run, known, blocks, offers)
        run.passed = max(run.passed, known)
        if run.audited and run.audited.match.chunks in ends:
            self._auditor.plan(run.audited, ends[run.audited.match.chunks], step)
            run.audited = None
        tokens = range(known * self._paging.chunk_tokens)
        unsaved = [prefix for prefix in ends if prefix > run.hit]
        tables = [chain.format.end(prefix, ends[prefix], tokens) for prefix in unsaved]
        if run.prompt_end in unsaved:
            run.has_saved_prompt_end = -1 not in _block_ids(tables[unsaved.index(run.prompt_end)])
        self._save(run, known, blocks, tables, step)
        if self._is_new_answer_end(run, reached):
            self._keep_answer_end(run, reached, blocks)

    def _offers(self, offers: Sequence[tuple[int, int, int]], known: int) -> dict[int, dict[int, int]]:
        """The blocks with the states that vLLM has kept in this step, by their prefix and KV cache group."""
        blocks: dict[int, dict[int, int]] = {}
        for group, block, tokens in offers:
            prefix, rest = divmod(tokens, self._paging.chunk_tokens)
            if not rest and prefix <= known:
                blocks.setdefault(prefix, {})[group] = block
        return blocks

    def _ends(
        self, run: Run, known: int, blocks: BlockIds, offers: Mapping[int, Mapping[int, int]]
    ) -> dict[int, BlockIds]:
        """The ends that this step has, each with the block tables to take it from."""
        wanted = [prefix for prefix in range(run.passed + 1, known + 1) if self._is_wanted(run, prefix)]
        if not self._paging.has_states:
            return dict.fromkeys(wanted, blocks)
        # In a prompt, only the table's first state is sure to be of a block's end. vLLM offers the others.
        size = self._paging.chunk_tokens
        ends = {prefix: blocks for prefix in wanted if prefix * size == run.local_tokens}
        for prefix, states in offers.items():
            ends[prefix] = [
                [states.get(number, 0)] * (prefix * size // group.block_tokens) if group.is_state else table
                for number, (group, table) in enumerate(zip(self._paging.groups, blocks, strict=True))
            ]
        return ends

    def _is_wanted(self, run: Run, prefix: int) -> bool:
        size = self._paging.chunk_tokens
        audited = run.audited and run.audited.match.chunks
        if prefix in (run.prompt_end, audited, run.request.shared_prefix_boundary // size):
            return True
        return self._retention is None or bool(self._retention and prefix * size % self._retention == 0)

    def _save(self, run: Run, known: int, blocks: BlockIds, ends: list[End], step: Step) -> None:
        chain = run.chain
        size = self._paging.chunk_tokens
        if chain.storable_tokens is not None and known > chain.storable_tokens // size:
            known = chain.storable_tokens // size
            ends = [end for end in ends if all(side.chunks.stop <= known for side in end)]
        if not chain.may_store(known * size) or not self._is_producer:
            return
        tokens = range(known * size)
        first = min(chain.stored, known)
        grown = chain.format.of_chain(chain.keys, range(first, known), blocks, tokens)
        if 0 < first <= len(chain.kept):
            grown.parent = chain.kept[first - 1]
        # With a block gone the chain has a gap, and nothing after it could be hit.
        chain.may_save = not grown.has_gap()
        sides = []
        for tables in ends:
            end = chain.format.of_end(chain.keys, tables)
            sides += end if not any(chunks.has_gap() for chunks in end) else []
        if not chain.may_save or not (grown.keys or sides):
            return
        chain.stored = max(chain.stored, known)
        save = [grown, *sides]
        for chunks in save:
            chunks.optional = not run.owed_tokens
            chunks.tenant = chain.tenant
        number = self._held.hold([block for chunks in save for block in chunks.block_ids()])
        step.saves[number] = save
        if self.reporter and grown.keys:
            self.reporter.saving(number, run.request, chain.pool_keys(), first, known)

    def _is_new_answer_end(self, run: Run, prefix: int) -> bool:
        if not run.chain.format.sides or not self._is_producer or prefix in run.answer_ends:
            return False
        return prefix > run.prompt_end and prefix * self._paging.chunk_tokens >= run.admitted_tokens

    def _keep_answer_end(self, run: Run, prefix: int, blocks: BlockIds) -> None:
        tables = run.chain.format.end(prefix, blocks, range(prefix * self._paging.chunk_tokens))
        self._held.keep(
            (run.request.request_id, prefix), [block for block in _block_ids(tables) if block != -1]
        )
        run.answer_ends[prefix] = tables
        self._drop_older_answer_ends(run)

    def _drop_older_answer_ends(self, run: Run) -> None:
        for prefix in [prefix for prefix in run.answer_ends if prefix < self._settled(run)]:
            self._drop_answer_end(run, prefix)

    def _drop_answer_end(self, run: Run, prefix: int) -> None:
        del run.answer_ends[prefix]
        self._held.drop((run.request.request_id, prefix))

    def _settled(self, run: Run) -> int:
        """The chunks that no step in flight and no rejected draft can change."""
        request = run.request
        return run.chain.count_known(request, request.num_computed_tokens - request.num_in_flight_tokens)


def _block_ids(end: End) -> list[int]:
    return [block for side in end for table in side.tables for block in table]
