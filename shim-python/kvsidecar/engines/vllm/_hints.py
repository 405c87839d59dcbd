"""What vLLM knows of a finished request's future. Eviction learns what each outlook means."""

from vllm.v1.request import Request, RequestStatus

from kvsidecar.engines._layer.requests import hinted_outlook


def outlook(request: Request) -> str:
    if hinted := hinted_outlook(request.kv_hints):
        return hinted
    if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
        return "length"
    if request.status != RequestStatus.FINISHED_STOPPED:
        return "other"
    # Tool calls are parsed outside the engine, but many models end them with a token of their own.
    return "end_turn" if request.stop_reason is None else "tool_use"
