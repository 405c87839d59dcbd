"""Keeps an LLM engine's KV cache in a sidecar's shared memory. It needs neither torch nor numpy."""

from kvsidecar._core import VERSION as __version__
from kvsidecar._core import Span, Transfer, Unavailable
from kvsidecar.client import Client, Group, Match

__all__ = ["Client", "Group", "Match", "Span", "Transfer", "Unavailable", "__version__"]
