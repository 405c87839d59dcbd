"""What a request asks to have kept or released, in its `kv_transfer_params` or in its KV hints."""

from dataclasses import dataclass, field
from typing import Any

# These are vLLM's, for the hint `cpu.retain`.
_USUAL_SECONDS = 300.0
_MOST_SECONDS = 3600.0


@dataclass
class Keeping:
    """Carry out the endings first."""

    ended: dict[str, bool] = field(default_factory=dict)
    """The names to end, each with whether its chunks are erased too."""
    kept: dict[str, float | None] = field(default_factory=dict)
    """The names to keep the prompt under, each with its seconds."""

    @classmethod
    def of(cls, kv_transfer_params: object, kv_hints: Any, session: str | None) -> "Keeping":
        """It raises for a parameter that cannot be used. Such a hint is passed over, as vLLM does."""
        keeping = cls()
        for action in kv_hints.actions if kv_hints else ():
            if action.action_version.split(".")[0] == "1":
                keeping._follow(action.action_type, action.payload, session)
        if wants_receipt(kv_transfer_params):
            assert isinstance(kv_transfer_params, dict)
            name, seconds = kv_transfer_params["keep"], kv_transfer_params.get("keep_seconds")
            if type(name) not in (str, int):
                raise ValueError(f"keep: it must be a name, not {type(name).__name__}")
            if seconds is not None and type(seconds) not in (int, float):
                raise ValueError(f"keep_seconds: it must be a number, not {type(seconds).__name__}")
            keeping.kept[str(name)] = seconds
        return keeping

    def _follow(self, action: str, payload: dict[str, Any], session: str | None) -> None:
        erases = action == "cpu.invalidate"
        name = payload.get("lease_id")
        if name is None and not erases:
            name = session
        if not name or not isinstance(name, str):
            return
        if erases or action == "cpu.release":
            self.kept.pop(name, None)
            self.ended[name] = erases or self.ended.get(name, False)
        elif action == "cpu.retain":
            seconds = _USUAL_SECONDS if payload.get("ttl_s") is None else payload["ttl_s"]
            if type(seconds) in (int, float) and seconds > 0:
                self.kept[name] = max(min(seconds, _MOST_SECONDS), self.kept.get(name) or 0)


def wants_receipt(kv_transfer_params: object) -> bool:
    """Whether the reply is to say how much is kept."""
    return isinstance(kv_transfer_params, dict) and kv_transfer_params.get("keep") not in (None, "")
