"""What vLLM knows of a finished request's future. Eviction learns what each outlook means."""

import re

from vllm.v1.request import Request, RequestStatus

# The kinds of action are the orchestrator's own words.
_DROPPING = re.compile("drop|evict|free|release|discard", re.IGNORECASE)


def outlook(request: Request) -> str:
    if request.kv_hints and request.kv_hints.actions:
        drops = any(_DROPPING.search(action.action_type) for action in request.kv_hints.actions)
        return "drop" if drops else "keep"
    if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
        return "length"
    if request.status != RequestStatus.FINISHED_STOPPED:
        return "other"
    # Tool calls are parsed outside the engine, but many models end them with a token of their own.
    return "end_turn" if request.stop_reason is None else "tool_use"
