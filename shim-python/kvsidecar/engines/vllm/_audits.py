"""The scheduler's side of audits and proofs: it hears the ranks' results, and acts on a mismatch."""

from dataclasses import dataclass, field

from kvsidecar.engines._layer.audit import Audits
from kvsidecar.engines._layer.foreign import ForeignChain
from kvsidecar.engines.vllm._formats import BlockIds
from kvsidecar.engines.vllm._held import HeldBlocks
from kvsidecar.engines.vllm._hits import Found, Source
from kvsidecar.engines.vllm._messages import Receipts, Step
from kvsidecar.engines.vllm._own_cache import OwnCache
from kvsidecar.engines.vllm._sidecars import Sidecars


@dataclass
class _Audit:
    hit: Found
    source: Source
    is_proof: bool
    results: list[str | None] = field(default_factory=list)


class Auditor:
    def __init__(self, sidecars: Sidecars, audits: Audits, held: HeldBlocks, own_cache: OwnCache) -> None:
        self._own_cache = own_cache
        self._sidecars = sidecars
        self._audits = audits
        self._held = held
        self._expected: dict[int, _Audit] = {}
        # Each with the number below which saves must have ended, or they would store it again.
        self._wrong: list[tuple[int, Source]] = []

    def plan(self, hit: Found, blocks: BlockIds, step: Step) -> None:
        """For the step that has computed the last of a hit's tokens."""
        for source, audit in hit.audits(blocks):
            number = self._held.hold([])
            step.audits[number] = audit
            self._expected[number] = _Audit(hit, source, source.writer in hit.unproved())

    def hear(self, receipts: Receipts) -> None:
        """Call it after the receipts have released their blocks."""
        for number, mismatch in receipts.audited:
            if audit := self._expected.get(number):
                audit.results.append(mismatch)
        for number in [number for number in self._expected if number < self._held.ended]:
            self._conclude(self._expected.pop(number))
        while self._wrong and self._wrong[0][0] <= self._held.ended:
            _, source = self._wrong.pop(0)
            self._sidecars.remove(source.all_keys())

    def _conclude(self, audit: _Audit) -> None:
        mismatch = next(filter(None, audit.results), None)
        # Each rank reads other heads of a foreign writer, so it takes all of them to prove one.
        needed = self._held.ranks if isinstance(audit.source, ForeignChain) else 1
        if not mismatch and len(audit.results) < needed:
            return
        if audit.source.writer:
            audit.source.writer.conclude(mismatch)
        if audit.is_proof:
            return
        self._audits.conclude(mismatch)
        if mismatch:
            audit.hit.chain.may_save = False
            self._wrong.append((self._held.planned, audit.source))
            # Other wrong hits may have been loaded before this one was found.
            self._own_cache.forget_all()
