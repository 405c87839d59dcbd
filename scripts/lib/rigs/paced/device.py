"""The staged GPU. Its time is counted in steps, and passes only when the engine waits."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class Device:
    def __init__(self) -> None:
        self.now = 0.0
        self.copy_steps = 0.3
        """What a load takes, whatever its size."""
        self._stream_ends = 0.0
        self._loads_end = 0.0

    def launch_step(self) -> float:
        """Returns when it ends."""
        self._stream_ends = self.after_stream() + 1
        return self._stream_ends

    def after_stream(self) -> float:
        """When the work that is on the compute stream now will have ended."""
        return max(self.now, self._stream_ends)

    def start_copy(self, is_load: bool) -> float:
        """Returns when it ends. Both connectors' copies wait for the compute stream."""
        if not is_load:
            return self.after_stream() + 0.1
        self._loads_end = max(self.after_stream(), self._loads_end) + self.copy_steps
        return self._loads_end


DEVICE = Device()


@dataclass
class Staged:
    """A transfer of ours, or a check of the weights. It really runs, but ends at the device's time."""

    real: Any
    ends: float

    def done(self) -> bool:
        # Strictly, since what follows a step on the stream ends a moment after it.
        if DEVICE.now <= self.ends:
            return False
        if hasattr(self.real, "wait"):
            self.real.wait()
        return True

    def wait(self, timeout: float | None = None) -> int:
        """To wait here is to hold the engine up until then."""
        DEVICE.now = max(DEVICE.now, self.ends + 0.01)
        return int(self.real.wait())

    def passed(self) -> bool:
        return bool(self.real.passed())


def stage(worker: Any) -> None:
    """For our connector's half in the worker."""
    client, model = worker.client, worker.model
    get, put, check = client.submit_get, client.submit_put, model.check
    client.submit_get = lambda *args, **more: Staged(get(*args, **more), DEVICE.start_copy(is_load=True))
    client.submit_put = lambda *args, **more: Staged(put(*args, **more), DEVICE.start_copy(is_load=False))
    model.check = lambda: Staged(check(), DEVICE.after_stream())


class StagedSpec(CPUOffloadingSpec):
    """vLLM's own offloading, whose copies need CUDA and so move no bytes here."""

    def get_worker(self, kv_caches: object) -> OffloadingWorker:
        return _StagedCopies()


class _StagedCopies(OffloadingWorker):
    def __init__(self) -> None:
        self._ends: dict[int, float] = {}

    def submit_store(self, job_id: int, *places: object) -> bool:
        self._ends[job_id] = DEVICE.start_copy(is_load=False)
        return True

    def submit_load(self, job_id: int, *places: object, expedited: bool = False) -> bool:
        self._ends[job_id] = DEVICE.start_copy(is_load=True)
        return True

    def get_finished(self) -> list[TransferResult]:
        ended = [job for job, end in self._ends.items() if end < DEVICE.now]
        for job in ended:
            del self._ends[job]
        return [TransferResult(job, success=True) for job in ended]

    def wait(self, job_ids: set[int]) -> None:
        DEVICE.now = max(DEVICE.now, *(self._ends.get(job, 0) + 0.01 for job in job_ids))

    def make_compute_wait(self, job_ids: set[int]) -> None:
        self.wait(job_ids)
