"""The scheduler's side of audits and proofs: it hears the ranks' results, and acts on a mismatch."""

from dataclasses import dataclass, field

from kvsidecar.engines._layer.audit import Audits
from kvsidecar.engines.vllm._held import HeldBlocks
from kvsidecar.engines.vllm._lookups import Found
from kvsidecar.engines.vllm._messages import Receipts
from kvsidecar.engines.vllm._own_cache import OwnCache
from kvsidecar.engines.vllm._sidecars import Sidecars


@dataclass
class _Audit:
    hit: Found
    results: list[str | None] = field(default_factory=list)


class Auditor:
    def __init__(self, sidecars: Sidecars, audits: Audits, held: HeldBlocks, own_cache: OwnCache) -> None:
        self._own_cache = own_cache
        self._sidecars = sidecars
        self._audits = audits
        self._held = held
        self._expected: dict[int, _Audit] = {}
        # Each with the number below which saves must have ended, or they would store it again.
        self._wrong: list[tuple[int, Found]] = []

    def expect(self, number: int, hit: Found) -> None:
        self._expected[number] = _Audit(hit)

    def hear(self, receipts: Receipts) -> None:
        """Call it after the receipts have released their blocks."""
        for number, mismatch in receipts.audited:
            if audit := self._expected.get(number):
                audit.results.append(mismatch)
        for number in [number for number in self._expected if number < self._held.ended]:
            self._conclude(self._expected.pop(number))
        while self._wrong and self._wrong[0][0] <= self._held.ended:
            _, hit = self._wrong.pop(0)
            self._sidecars.remove(hit.source.format.all_keys(hit.source.keys))

    def _conclude(self, audit: _Audit) -> None:
        if not audit.results:
            return
        mismatch = next(filter(None, audit.results), None)
        writer = audit.hit.writer
        is_proof = writer is not None and not writer.is_right
        if writer:
            writer.conclude(mismatch)
        if is_proof:
            return
        self._audits.conclude(mismatch)
        if mismatch:
            audit.hit.chain.may_save = False
            self._wrong.append((self._held.planned, audit.hit))
            # Other wrong hits may have been loaded before this one was found.
            self._own_cache.forget_all()
