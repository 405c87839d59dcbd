import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable

from rigs.chaos.worker import SLACK, TIMEOUT, Count, open_counts
from rigs.harness import Sidecar, eventually
from rigs.tiered import key_file, with_options

POOL_BYTES = 32 << 20


class Client:
    """One worker after another, each started when the last has been killed."""

    def __init__(self, role: str, number: int, sidecar: Sidecar, rng: random.Random) -> None:
        self.role, self._socket, self._rng = role, sidecar.socket, rng
        self._path = sidecar.directory / f"counts-{number}"
        self._path.write_bytes(bytes(8 * len(Count)))
        self.counts = open_counts(self._path)
        self.start()

    def start(self) -> None:
        arguments = [self.role, self._socket, str(self._path), str(self._rng.getrandbits(32))]
        self.process = subprocess.Popen([sys.executable, "-m", "rigs.chaos.worker", *arguments])
        self._calls_before = self.counts[Count.CALLS]

    def is_at_work(self) -> bool:
        return self.counts[Count.CALLS] > self._calls_before

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Chaos:
    def __init__(self, sidecar: Sidecar, clients: list[Client], rng: random.Random) -> None:
        self.sidecar, self.clients, self.rng = sidecar, clients, rng
        self.faults: Counter[str] = Counter()
        self.crashes = 0
        self._recoveries: dict[object, tuple[float, Callable[[], object]]] = {}

    def run(self, faults: int) -> None:
        victims: list[Sidecar | Client] = [self.sidecar, *self.clients]
        while self.faults.total() < faults or self._recoveries:
            time.sleep(self.rng.uniform(0, 0.08))
            for victim, (due, recover) in list(self._recoveries.items()):
                if time.monotonic() >= due:
                    del self._recoveries[victim]
                    recover()
            if self.faults.total() < faults:
                self.strike(self.rng.choice(victims))

    def strike(self, victim: Sidecar | Client) -> None:
        if victim in self._recoveries or (isinstance(victim, Client) and not victim.is_at_work()):
            return
        assert victim.process is not None
        process, kill = victim.process, self.rng.random() < 0.5
        self.crashes += process.poll() is not None
        self.faults[
            f"{victim.role if isinstance(victim, Client) else 'sidecar'} {'kills' if kill else 'pauses'}"
        ] += 1
        if kill:
            process.kill()
            process.wait()
            self.later(victim, victim.start if isinstance(victim, Client) else victim.launch)
            return

        def switch(number: signal.Signals) -> None:
            if isinstance(victim, Client):
                victim.counts[Count.PAUSES] += number == signal.SIGSTOP
            process.send_signal(number)
            if isinstance(victim, Client):
                victim.counts[Count.PAUSES] += number == signal.SIGCONT

        switch(signal.SIGSTOP)
        self.later(victim, lambda: switch(signal.SIGCONT))

    def later(self, victim: object, recover: Callable[[], object]) -> None:
        """Most outages are short. Some outlast a call's timeout and its slack, and every pin."""
        seconds = (
            self.rng.uniform(0, 0.1)
            if self.rng.random() < 0.9
            else self.rng.uniform(1, 1.5) * (TIMEOUT + SLACK)
        )
        self._recoveries[victim] = time.monotonic() + seconds, recover

    def leaked_pages(self) -> int:
        """With the workers alive but idle, all of the pool must be there for one chunk."""
        for client in self.clients:
            client.counts[Count.IDLE] = 1
        eventually(
            lambda: all(one.counts[Count.IDLE] == 2 or one.process.poll() is not None for one in self.clients)
        )
        self.crashes += sum(client.process.poll() is not None for client in self.clients)
        eventually(self.sidecar.is_listening)
        with self.sidecar.client() as probe:
            try:
                eventually(lambda: probe.put([os.urandom(32)], [bytes(POOL_BYTES)]), 60)
            except TimeoutError:
                stats = probe.stats()
                return max(1, int(stats["held_bytes"] // stats["page_bytes"]))
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/chaos")
    parser.add_argument("--faults", type=int, default=1000, help="how many kills and pauses (default 1000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tier", metavar="URL", help="default: a small disk tier; an empty URL is none")
    parser.add_argument(
        "--untimed", action="store_true", help="late calls are no failure, as on a busy machine"
    )
    parser.add_argument("--compress", action="store_true", help="add ?compress=on to the tier")
    parser.add_argument("--encrypt", action="store_true", help="give the sidecar a --tier-key-file")
    options = parser.parse_args()
    rng = random.Random(options.seed)

    with contextlib.ExitStack() as stack:
        # Smaller than the data, so that the tier evicts too.
        disk = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}?size=40MiB"
        tier = disk if options.tier is None else options.tier
        tier = with_options(tier, compress="on") if options.compress else tier
        sidecar = Sidecar(size=POOL_BYTES, page_size="64KiB", pin_ttl="200ms", tier=tier)
        if options.encrypt:
            sidecar.settings["tier_key_file"] = key_file(sidecar.directory, "chaos")
        stack.enter_context(sidecar).start()
        clients = [Client(role, number, sidecar, rng) for number, role in enumerate(["writer", "reader"] * 2)]
        for client in clients:
            stack.callback(client.kill)
        chaos = Chaos(sidecar, clients, rng)
        chaos.run(options.faults)
        failures = {"leaked pages": chaos.leaked_pages(), "crashes": chaos.crashes}
        failures["damage reports"] = sidecar.log().count("damaged:")
        failures["corrupt chunks in the tier"] = sidecar.log().count("removing a corrupt chunk")

    totals = {count: sum(client.counts[count] for client in clients) for count in Count}
    failures |= {"wrong chunks": totals[Count.WRONG_CHUNKS], "late calls": totals[Count.LATE_CALLS]}
    failures["matches without a state or window"] = totals[Count.WRONG_MATCHES]
    work = {
        count.name.lower().replace("_", " "): totals[count] for count in Count if count < Count.WRONG_CHUNKS
    }
    work[f"longest call, ms (timeout {TIMEOUT * 1e3:.0f})"] = max(
        one.counts[Count.LONGEST_CALL_MS] for one in clients
    )
    for name, value in (dict(sorted(chaos.faults.items())) | work | failures).items():
        print(f"{name:36}{value:16,}")
    if options.untimed:
        del failures["late calls"]
    if any(failures.values()) or not totals[Count.CHUNKS_CHECKED] or not totals[Count.GROUPED_HITS]:
        sys.exit("the chaos run failed")


main()
