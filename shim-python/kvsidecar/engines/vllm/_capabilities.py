"""What the connector tells vLLM about itself. A release that does not ask one of these ignores it."""

from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.request import Request


class Capabilities:
    _kv_transfer_config: KVTransferConfig

    @property
    def requires_kv_delivery(self) -> bool:
        """A save that is lost is only a later miss."""
        return False

    @property
    def has_unordered_loads(self) -> bool:
        """A load waits for the work that was on the engine's stream when it was submitted."""
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """The end of a load then goes back with the step that is running, and not with one yet to come."""
        return True

    @property
    def supports_load_range(self) -> bool:
        """A load always starts where the engine's own hit ends."""
        return False

    def may_load_async(self, request: Request) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """A key covers the tokens past its chunk that a draft model's last position depends on."""
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """A load that fails can leave any bytes in its blocks."""
        return False

    @classmethod
    def requests_sliding_window_replay(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """A window's blocks are stored like any others."""
        return False

    @classmethod
    def supports_checkpoint(cls, vllm_config: VllmConfig) -> bool:
        """The pool's mapping and its lock cannot be restored in another process."""
        return False
