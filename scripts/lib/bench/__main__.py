import argparse
import importlib

SUITES = {
    "bytes": "put, get and lookup beside memcpy, a pyzmq echo, Mooncake, LMCache and Valkey",
    "paged": "gather and scatter of an engine's blocks, also beside the last release and from other layouts",
    "engine": "vLLM and SGLang at a GPU's pace, beside no connector and vLLM's own offloading",
    "clients": "8 and 64 processes at once",
    "tiers": "loads from each tier",
    "distance": "loads from Valkey and S3 through a link with delay and a cap, also with a stall",
    "recompute": "first tokens in `vllm serve` with a far tier, beside always loading and never loading",
    "writes": "the cost of writing one long chain to a tier, beside many short ones",
    "outages": "calls while a tier is down or frozen",
    "eviction": "hit rates beside LRU's",
    "curve": "the live curve beside replay, on the trace that $KVSIDECAR_DEV_TRACE names",
    "rollout": "pool hits after a sidecar is replaced, on the trace that $KVSIDECAR_DEV_TRACE names",
    "scale": "restart time, call cost, memory and a clear at 100,000 and 1,000,000 chunks (needs 5 GiB)",
    "audit": "what honest recomputation differs by, and what an audited hit costs",
    "sharing": "what a hit from another engine changes in bf16 (needs the oldest engines set up too)",
    "identity": "what taking an engine's identity and watching its weights cost",
    "vllm": "hits, misses and conversations in `vllm serve`, beside no connector and LMCache's server",
}
DEFAULT = ["bytes", "tiers"]

parser = argparse.ArgumentParser(
    prog="scripts/bench",
    epilog=f"The default is: {' '.join(DEFAULT)}",
    formatter_class=argparse.RawTextHelpFormatter,
)
parser.add_argument("suites", nargs="*", help="\n".join(f"{name}: {text}" for name, text in SUITES.items()))
suites = parser.parse_args().suites or DEFAULT
if unknown := set(suites) - set(SUITES):
    parser.error(f"{unknown.pop()!r} is not one of {', '.join(SUITES)}")
for suite in suites:
    importlib.import_module(f"bench.{suite}_suite").main()
