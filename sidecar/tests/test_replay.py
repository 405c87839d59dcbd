import gzip
import hashlib
import json
import math
import random
import subprocess
from xml.etree import ElementTree

import pytest

from rigs.chunks import KIB
from rigs.harness import BINARY


def chats(requests=1500):
    """Conversations that grow by a few chunks a turn, under one system prompt."""
    rng, live, fresh = random.Random(1), [], iter(range(1, 10**9))
    for _ in range(requests):
        chat = live.pop(rng.randrange(len(live))) if len(live) > 100 and rng.random() < 0.7 else [0]
        chat = chat + [next(fresh) for _ in range(rng.randint(1, 4))]
        if rng.random() < 0.8:
            live.append(chat)
        yield chat


def lines(requests, **fields):
    return [json.dumps({"timestamp": 0, "hash_ids": ids, **fields}) for ids in requests]


def replay(*arguments):
    return subprocess.run([BINARY, "replay", *map(str, arguments)], capture_output=True, text=True)


def report(*arguments):
    result = replay("--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(lines(chats())) + "\n")
    return path


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_it_gives_the_hit_rate_of_a_real_sidecar(trace, make_sidecar, eviction):
    sidecar = make_sidecar(page_size="4KiB", size=400 * 4 * KIB, eviction=eviction).start()
    hits = asked = 0
    with sidecar.client() as client:
        for ids in chats():
            keys = [hashlib.sha256(str(number).encode()).digest() for number in ids]
            hits, asked = hits + client.lookup(keys), asked + len(keys)
            client.put(keys, [b"x"] * len(keys), optional=True)
    result = report(trace, "--sizes", 400)
    bounded, unbounded = (row["hit_rate"][eviction] for row in result["sizes"])
    assert bounded == pytest.approx(hits / asked, abs=0.005)
    assert bounded < unbounded - 0.1
    assert unbounded == pytest.approx(1 - result["distinct_chunks"] / asked)


def test_a_trace_gives_the_same_however_it_was_saved(trace, tmp_path):
    clean, expected = lines(chats()), report(trace, "--sizes", 300)
    other = tmp_path / "other.jsonl"
    for text in [
        "\ufeff" + "\r\n".join(clean),
        "\r".join(clean),
        "\n\n  \n".join(clean) + "\n\n",
        "\n".join(lines(chats(), input_length=5, note={"é": [None]})),
        "\n".join(lines([f"{number:064x}" for number in ids] for ids in chats())),
        "\n".join(
            lines([2**64 - 1 - number if number % 2 else -number for number in ids] for ids in chats())
        ),
    ]:
        other.write_bytes(text.encode())
        assert report(other, "--sizes", 300) == expected
    for encoding in ("utf-16-le", "utf-16-be"):
        other.write_bytes(("\ufeff" + "\r\n".join(clean)).encode(encoding))
        assert report(other, "--sizes", 300) == expected
    other.write_bytes(gzip.compress(trace.read_bytes()))
    assert report(other, "--sizes", 300) == expected
    other.write_bytes(other.read_bytes()[:-100])
    assert "bad trace" in replay(other).stderr


def rates(tmp_path, text, size, *flags):
    (path := tmp_path / "made.jsonl").write_text("\n".join(text))
    return report(path, "--sizes", size, *flags)["sizes"][0]["hit_rate"]


def test_a_block_after_another_prefix_is_another_chunk_but_a_request_may_begin_within_a_chain(tmp_path):
    assert rates(tmp_path, lines([[1, 2, 3], [4, 5, 6], [1, 5, 3], [2, 3, 7]]), 100)["lru"] == 3 / 12


def test_nan_and_whole_floats_are_read_as_python_and_pandas_write_them(trace, tmp_path):
    gaps = dict.fromkeys(["chunk_bytes", "delay", "session_id", "stop", "timestamp", "ttft"], math.nan)
    mixed = ([float(number) for number in ids] if row % 2 else ids for row, ids in enumerate(chats()))
    (other := tmp_path / "other.jsonl").write_text("\n".join(lines(mixed, **gaps, rates=[-math.inf])))
    assert report(other, "--sizes", 300) == report(trace, "--sizes", 300)


def turn(session, ids, **time):
    return json.dumps({"session_id": session, "hash_ids": ids, **time})


@pytest.mark.parametrize("later_turns", [([8], [9, 10]), ([5, 6, 7, 8], [5, 6, 7, 8, 9, 10])], ids=str)
def test_a_turn_with_a_delay_goes_on_from_its_sessions_last(tmp_path, later_turns):
    text = [turn(1, [5, 6, 7], timestamp=0), *(turn(1.0, ids, delay=40.5) for ids in later_turns)]
    text.append(turn(2, [5, 6, 7], timestamp=900))
    assert rates(tmp_path, text, 100)["lru"] == (3 + 4 + 3) / (3 + 4 + 6 + 3)


@pytest.mark.parametrize(("second_start", "hits"), [(5, 0), (15, 2)])
def test_sessions_with_delays_run_side_by_side_as_their_times_say(tmp_path, second_start, hits):
    text = [turn("a", [1], timestamp=0), turn("a", [], delay=10)]
    text += [turn("b", [2], timestamp=second_start), turn("b", [], delay=10)]
    assert rates(tmp_path, text, 1)["lru"] == hits / 4


def test_the_optimum_keeps_what_returns_soonest_and_bounds_both_policies(trace, tmp_path):
    in_turn = rates(tmp_path, lines([[1, 2], [3, 4]] * 3), 2)
    assert (in_turn["lru"], in_turn["optimal"]) == (0, 4 / 12)
    *bounded, unbounded = (row["hit_rate"] for row in report(trace)["sizes"])
    assert all(max(row["lru"], row["learned"]) <= row["optimal"] for row in bounded)
    assert unbounded["optimal"] == unbounded["lru"]


def test_the_reason_for_a_stop_is_learned_from_unless_hints_are_off(tmp_path):
    rng, text = random.Random(2), []
    returns = [rng.random() < 0.3 for _ in range(1500)]
    for name, will_return in enumerate(returns):
        text += lines([[f"{name}/{at}" for at in range(10)]], stop="tool_use" if will_return else "end_turn")
        if name >= 40 and returns[name - 40]:
            text += lines([[f"{name - 40}/{at}" for at in range(10)]], session_id=None, stop="")
    assert rates(tmp_path, text, 200)["learned"] > 1.5 * rates(tmp_path, text, 200, "--no-hints")["learned"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [1, 2', "EOF"),
        ('{"ids": [1]}', "hash_ids"),
        ('{"hash_ids": [1, 2.5]}', "item 2"),
        ('{"hash_ids": [1], "chunk_bytes": 0.5}', "chunk_bytes"),
        ('{"hash_ids": [1, NaN]}', "item 2"),
        ('{"hash_ids": [9007199254740993.0]}', "lost its last digits"),
        ('{"hash_ids": [1], "session_id": "a", "delay": "4 s"}', "delay is no number"),
        ('{"hash_ids": [1]} {"hash_ids": [2]}', "trailing characters at column 19"),
        ("[[1, 2], 3]", "one JSON object"),
        (json.dumps({"hash_ids": [0] * 65537}), "limit"),
    ],
    ids=range(10),
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    path = tmp_path / "broken.jsonl"
    path.write_bytes(f'{{"hash_ids": [1]}}\r\n\r\n{line}\r\n'.encode())
    result = replay(path)
    assert result.returncode == 1
    assert "broken.jsonl" in result.stderr and "line 3:" in result.stderr and cause in result.stderr


def test_sizes_in_bytes_need_a_size_of_chunk_from_the_trace_or_a_flag(trace, tmp_path):
    assert "--chunk-size" in replay(trace, "--sizes", "300MiB").stderr
    expected = report(trace, "--sizes", "300MiB", "--chunk-size", "1MiB")
    assert expected["sizes"][0]["hit_rate"] == report(trace, "--sizes", 300)["sizes"][0]["hit_rate"]

    recorded, text = tmp_path / "recorded", lines(chats(), chunk_bytes=1 << 20)
    recorded.mkdir()
    as_pandas_writes = "\n".join(text[700:]).replace("1048576", "1048576.0")
    (recorded / "2.jsonl.gz").write_bytes(gzip.compress(as_pandas_writes.encode()))
    (recorded / "1.jsonl").write_text("\n".join(text[:700]))
    assert report(recorded, "--sizes", "300MiB") == expected


def test_larger_chunks_take_more_room(tmp_path):
    path = tmp_path / "mixed.jsonl"
    path.write_text("\n".join((lines([[1]], chunk_bytes=1000) + lines([[2]], chunk_bytes=3000)) * 2))
    rows = report(path, "--sizes", "3500B,4000B")["sizes"]
    assert [row["hit_rate"]["lru"] for row in rows] == [0, 0.5, 0.5]


def test_the_table_and_the_plot_show_each_size(trace, tmp_path):
    plot = tmp_path / "plot.svg"
    table, rows = replay(trace, "--svg", plot).stdout, report(trace)["sizes"]
    assert len(rows) == 8 and all(f"{row['hit_rate']['learned']:.4f}" in table for row in rows)
    assert len(list(ElementTree.parse(plot).iter("{http://www.w3.org/2000/svg}circle"))) == 3 * 7
