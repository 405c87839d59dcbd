"""The metrics, the dashboard and the alerts' series, through promtool and a real Prometheus."""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from observed import AWKWARD, engine, recorded, scrape
from rigs.chunks import KIB, chain, store, verified
from rigs.harness import ROOT, eventually, free_port, running
from rigs.tiered import start_with


@pytest.fixture
def busy(make_sidecar, tmp_path):
    """A sidecar that has something to say in every metric, and a function that makes more traffic."""
    sidecar = make_sidecar(page_size="4KiB", http=f"127.0.0.1:{free_port()}", quota="a=1MiB")
    start_with(sidecar, f"file://{tmp_path}/tier?size=64MiB")
    with engine(sidecar, model=AWKWARD) as client, engine(sidecar, model=AWKWARD, extra={AWKWARD: 1}):

        def request():
            client.lookup(chain("b", 1), tenant="a")
            client.lookup(chain("a", 4))
            store(client, chain("a", 3), KIB)
            verified(client, chain("a", 3), KIB)

        request()
        request()
        recorded(sidecar)
        yield sidecar, request


def test_promtool_accepts_the_metrics_and_the_manual_lists_them(busy):
    text = scrape(busy[0])
    checked = subprocess.run(["promtool", "check", "metrics"], input=text.encode(), capture_output=True)
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, b"", b"")
    manual = (ROOT / "docs/observing.md").read_text()
    assert [name for name in re.findall(r"# TYPE kvsidecar_(\w+)", text) if f"`{name}`" not in manual] == []


def test_the_alerts_watch_metrics_that_the_sidecar_has(busy):
    watched = set(re.findall(r"kvsidecar_\w+", (ROOT / "examples/chart/alerts.yaml").read_text()))
    assert watched and watched - set(re.findall(r"# TYPE (\w+)", scrape(busy[0]))) == set()


def scraped(sidecar):
    """The tokens that have hit in the pool, and the age of that number."""
    text = scrape(sidecar)
    tokens = re.search(r'^kvsidecar_hit_tokens_total\{.*,tier="pool"\} (\d+)$', text, re.M)
    age = re.search(r"^kvsidecar_statistics_age_seconds (.+)$", text, re.M)
    return int(tokens[1]), float(age[1])


def test_each_of_many_scrapes_is_up_to_date(busy):
    sidecar, request = busy
    eventually(lambda: scraped(sidecar)[0] == 48)

    def none_gives_up_on_the_loop():
        request()
        tokens = sidecar.stats()["hit_tokens"]
        with ThreadPoolExecutor(16) as threads:
            results = list(threads.map(scraped, [sidecar] * 32))
        assert all(found == tokens for found, age in results if age < 1)
        return all(age < 1 for _, age in results)

    eventually(none_gives_up_on_the_loop)


@contextlib.contextmanager
def loop_paused(sidecar):
    """Stops the main thread, which runs the request loop, and no other, as a debugger would."""
    thread = sidecar.process.pid
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    seize, interrupt, detach = 0x4206, 0x4207, 17
    assert ptrace(seize, thread, None, None) == ptrace(interrupt, thread, None, None) == 0, ctypes.get_errno()
    os.waitpid(thread, 0)
    try:
        yield
    finally:
        ptrace(detach, thread, None, None)


def test_a_scrape_of_a_stuck_loop_gives_the_last_numbers_with_their_age(busy):
    sidecar, request = busy
    eventually(lambda: scraped(sidecar)[0] == 48)
    request()
    with loop_paused(sidecar):
        tokens, age = scraped(sidecar)
    assert tokens == 48 and age >= 1
    eventually(lambda: scraped(sidecar)[0] == 96)


def test_every_query_of_the_dashboard_has_an_answer(busy, tmp_path):
    (sidecar, request), address = busy, f"127.0.0.1:{free_port()}"
    job = {
        "job_name": "kvsidecar",
        "scrape_interval": "250ms",
        "static_configs": [{"targets": [sidecar.settings["http"]]}],
    }
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
    flags = {
        "config.file": tmp_path / "config",
        "storage.tsdb.path": tmp_path / "data",
        "web.listen-address": address,
    }
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        expression = re.sub(r"\$__(rate_interval|range)", "1m", expression.replace("$instance", ".*"))
        with direct.open(
            f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}", timeout=30
        ) as reply:
            return [row for row in json.load(reply)["data"]["result"] if row["value"][1] != "NaN"]

    def has_rates():
        request()
        with contextlib.suppress(OSError):
            return query("rate(kvsidecar_lookups_total[1m]) > 0")

    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    with running(["prometheus", *(f"--{name}={value}" for name, value in flags.items())], tmp_path / "log"):
        eventually(has_rates, 120)
        assert expressions and [expression for expression in expressions if not query(expression)] == []
        metric, label = re.fullmatch(
            r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"]
        ).groups()
        assert query(metric)[0]["metric"][label] == sidecar.settings["http"]
        (mismatch,) = query("kvsidecar_identity_mismatch")
        assert mismatch["metric"]["model"] == mismatch["metric"]["field"] == AWKWARD
