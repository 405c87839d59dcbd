"""A vLLM worker whose second rank has the sidecar at $SECOND_SOCKET, as it would on another node."""

import os

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self):
        if self.rank == 1:
            os.environ["KVSIDECAR_SOCKET"] = os.environ["SECOND_SOCKET"]
        super().init_device()
