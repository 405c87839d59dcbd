"""The scheduler's side of the audit: it hears the ranks' results, and removes a chain that was wrong."""

from dataclasses import dataclass, field
from functools import partial

from vllm.v1.request import Request

from kvsidecar import _core
from kvsidecar.engines._layer.audit import Audits
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.vllm._held import HeldBlocks
from kvsidecar.engines.vllm._lookups import Chain
from kvsidecar.engines.vllm._messages import Receipts


@dataclass
class _Audit:
    request: Request
    chain: Chain
    results: list[str | None] = field(default_factory=list)


class Auditor:
    def __init__(self, client: EngineClient, audits: Audits, held: HeldBlocks) -> None:
        self._client = client
        self._audits = audits
        self._held = held
        self._lane = client.lane("remove")
        self._expected: dict[int, _Audit] = {}
        # Each with the number below which saves must have ended, or they would store it again.
        self._wrong: list[tuple[int, Chain]] = []

    def expect(self, number: int, request: Request, chain: Chain) -> None:
        self._expected[number] = _Audit(request, chain)

    def hear(self, receipts: Receipts) -> None:
        """Call it after the receipts have released their blocks."""
        for number, mismatch in receipts.audited:
            if audit := self._expected.get(number):
                audit.results.append(mismatch)
        for number in [number for number in self._expected if number < self._held.ended]:
            self._conclude(self._expected.pop(number))
        while self._wrong and self._wrong[0][0] <= self._held.ended:
            self._lane.submit(partial(self._remove, self._wrong.pop(0)[1]), failed=None)

    def _conclude(self, audit: _Audit) -> None:
        mismatch = next(filter(None, audit.results), None)
        if audit.results:
            self._audits.conclude(mismatch)
        if mismatch:
            audit.chain.may_save = False
            self._wrong.append((self._held.planned, audit.chain))
            self._held.forget_contents(audit.request)

    def _remove(self, chain: Chain) -> None:
        keys = chain.format.all_keys(chain.keys)
        for start in range(0, len(keys), _core.BATCH):
            self._client.remove(keys[start : start + _core.BATCH])
