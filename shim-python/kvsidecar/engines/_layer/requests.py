"""What a request says beside its tokens, in the forms that several engines have.

Its `kv_transfer_params` are whatever the engine's user has sent.
"""

import re
from typing import Any

# The kinds of action are the orchestrator's own words.
_INVALIDATING = re.compile("invalidate", re.IGNORECASE)
_DROPPING = re.compile("drop|evict|free|release|discard|invalidate|unpin", re.IGNORECASE)
_KEEPING = re.compile("keep|retain|pin|prefetch|protect", re.IGNORECASE)


def hinted_outlook(kv_hints: Any) -> str | None:
    """What an orchestrator's KV hints expect of the request's chunks, if we know any of their actions."""
    if _has_action(kv_hints, _DROPPING):
        return "drop"
    return "keep" if _has_action(kv_hints, _KEEPING) else None


def storable_tokens(kv_transfer_params: object, kv_hints: Any) -> int | None:
    """How many leading tokens the request allows to be stored, or None for all.

    A limit that cannot be read allows none.
    """
    parameters = kv_transfer_params if isinstance(kv_transfer_params, dict) else {}
    if parameters.get("lmcache.skip_save") or _has_action(kv_hints, _INVALIDATING):
        return 0
    limit = parameters.get("max_offload_tokens")
    if limit is None:
        return None
    return limit if type(limit) is int and limit > 0 else 0


def named_tenant(kv_transfer_params: object) -> str | None:
    """A number means the same as its digits."""
    tenant = kv_transfer_params.get("tenant") if isinstance(kv_transfer_params, dict) else None
    if tenant is None or tenant == "":
        return None
    if isinstance(tenant, bool) or not isinstance(tenant, str | int):
        raise ValueError(f"tenant: it must be text, not {type(tenant).__name__}")
    return str(tenant)


def _has_action(kv_hints: Any, kind: re.Pattern[str]) -> bool:
    return bool(kv_hints) and any(kind.search(action.action_type) for action in kv_hints.actions)
