import argparse
import importlib

SUITES = {
    "bytes": "put, get and lookup beside memcpy, a pyzmq echo and Valkey (the default)",
    "scale": "restart time, call cost and memory at 100,000 and 1,000,000 chunks (needs 5 GiB)",
    "vllm": "time to first token of a restarted `vllm serve`, cold and from the cache",
}

parser = argparse.ArgumentParser(prog="scripts/bench", formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("suites", nargs="*", help="\n".join(f"{name}: {text}" for name, text in SUITES.items()))
suites = parser.parse_args().suites or ["bytes"]
if unknown := set(suites) - set(SUITES):
    parser.error(f"{unknown.pop()!r} is not one of {', '.join(SUITES)}")
for suite in suites:
    importlib.import_module(f"bench.{suite}_suite").main()
