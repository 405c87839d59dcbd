import os
import signal
import time

import pytest

from rigs.actors import PAUSED_WRITER, actor
from rigs.chunks import KIB, MIB, chain, store, turn_over, verified
from rigs.harness import eventually


@pytest.mark.parametrize("restart", [False, True])
def test_a_paused_writer_changes_no_other_chunk_when_it_goes_on(sidecar, client, restart):
    with actor(sidecar.socket, PAUSED_WRITER) as writer:
        assert writer.hear() == "reserved"
        writer.send(signal.SIGSTOP)
        if restart:
            sidecar.restart()
        time.sleep(0.6)
        turn_over(client, "writes", 200 * MIB)
        others = chain("others", 64)
        assert store(client, others, MIB) == 56
        writer.send(signal.SIGCONT)
        writer.go_on()
        assert writer.hear() == "1"
        assert (verified(client, others, MIB), verified(client, chain("slow", 1), 8 * MIB)) == (56, 1)


def test_a_stuck_writer_does_not_block_its_key(sidecar, client):
    with actor(sidecar.socket, PAUSED_WRITER) as writer:
        assert writer.hear() == "reserved"
        assert store(client, chain("slow", 1), 8 * MIB) == 1
        writer.go_on()
        assert writer.hear() == "1"
    eventually(lambda: client.stats()["used_bytes"] == 8 * MIB)


def test_a_reader_that_pauses_in_its_copy_past_its_pin_gets_a_miss(make_sidecar):
    sidecar = make_sidecar(pin_ttl="50ms").start()
    reading = """
        import itertools
        for turn in itertools.count():
            keys = chain(turn, 1)
            data, out = payload(keys[0], 40 * MIB), bytearray(40 * MIB)
            client.put(keys, [data])
            client.lookup(keys, pin="hit")
            print("reading")
            while (hit := client.get_into(keys, [out])) and out == data:
                pass
            # A miss that leaves the buffer as it was came before the copy, not after it.
            print("wrong" if hit else "torn" if out != data and any(out[:64]) else "clean")
            input()
    """
    with sidecar.client() as client, actor(sidecar.socket, reading) as reader:
        for turn in range(60):
            assert reader.hear() == "reading"
            time.sleep(0.05)
            reader.send(signal.SIGSTOP)
            eventually(lambda: client.stats()["pins"] == 0)
            turn_over(client, f"writes/{turn}", 64 * MIB)
            reader.send(signal.SIGCONT)
            outcome = reader.hear()
            assert outcome in ("torn", "clean")
            if outcome == "torn":
                return
            reader.go_on()
    pytest.fail("the reader was never paused in a copy")


@pytest.mark.parametrize("while_the_sidecar_is_down", [False, True])
def test_all_that_a_killed_client_held_is_freed(sidecar, client, while_the_sidecar_is_down):
    holding = """
        store(client, chain("a", 4), MIB)
        held = client.reserve([60 * MIB]), client.view(chain("a", 2)), client.lookup(chain("a", 4), pin="p")
        print("holding")
        input()
    """
    with actor(sidecar.socket, holding) as victim:
        assert victim.hear() == "holding"
        assert store(client, chain("b", 1), MIB) == 0
        if while_the_sidecar_is_down:
            sidecar.stop()
    if while_the_sidecar_is_down:
        sidecar.start()
    # Nothing here asks for statistics, which would make the sidecar look for the dead at once.
    eventually(lambda: store(client, chain("b", 1), 64 * MIB))


FORKING = """
    span = client.reserve([MIB])
    if os.fork() == 0:
        span = client.reserve([2 * MIB])
        who = "child"
    else:
        who = "parent"
    if who == "child":
        print(os.getpid())
    if who == "%s":
        input()
        print(who, store(client, chain("a", 2), KIB), verified(client, chain("a", 2), KIB))
    signal.pause()
"""


@pytest.mark.parametrize(("survivor", "held"), [("parent", MIB), ("child", 2 * MIB)])
def test_after_a_fork_either_process_outlives_the_other(sidecar, client, survivor, held):
    with actor(sidecar.socket, FORKING % survivor) as pair:
        child = int(pair.hear())
        assert client.stats()["held_bytes"] == 3 * MIB
        os.kill(child if survivor == "parent" else pair.process.pid, signal.SIGKILL)
        eventually(lambda: client.stats()["held_bytes"] == held)
        pair.go_on()
        assert pair.hear() == f"{survivor} 2 2"


def test_forks_amid_busy_threads_work_and_exit_cleanly(sidecar):
    forking = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def busy():
            while True:
                store(client, chain(os.urandom(4), 2), 100 * KIB)
                kvsidecar.Client(sys.argv[1], strict=True, timeout=20, populate=False).close()
        for _ in range(2):
            threading.Thread(target=busy, daemon=True).start()
        statuses = set()
        for turn in range(30):
            if os.fork() == 0:
                signal.alarm(30)
                if turn % 2:
                    client.close()
                    sys.exit(0)
                sys.exit(store(client, chain(turn, 1), KIB) != 1)
            statuses.add(os.wait()[1])
        print(statuses)
    """
    with actor(sidecar.socket, forking) as parent:
        assert parent.hear() == "{0}"
        assert parent.process.wait() == 0


def test_an_idle_client_stays_attached(make_sidecar):
    sidecar = make_sidecar(pin_ttl="10ms", log_level="debug").start()
    with sidecar.client() as client:
        (span,) = client.reserve([KIB])
        time.sleep(1.5)
        assert client.commit(chain("a", 1), [span]) == 1
        assert sidecar.log().count("has attached") == 1
