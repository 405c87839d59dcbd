"""What a request says beside its tokens, in the forms that several engines have."""

import re
from typing import Any

# The kinds of action are the orchestrator's own words.
_DROPPING = re.compile("drop|evict|free|release|discard", re.IGNORECASE)


def hinted_outlook(kv_hints: Any) -> str | None:
    """What an orchestrator's KV hints expect of the request's chunks, if they have any action."""
    if not kv_hints or not kv_hints.actions:
        return None
    return "drop" if any(_DROPPING.search(action.action_type) for action in kv_hints.actions) else "keep"


def named_tenant(kv_transfer_params: object) -> str | None:
    """The parameters are whatever the engine's user has sent. A number means the same as its digits."""
    tenant = kv_transfer_params.get("tenant") if isinstance(kv_transfer_params, dict) else None
    if tenant is None or tenant == "":
        return None
    if isinstance(tenant, bool) or not isinstance(tenant, str | int):
        raise ValueError(f"tenant: it must be text, not {type(tenant).__name__}")
    return str(tenant)
