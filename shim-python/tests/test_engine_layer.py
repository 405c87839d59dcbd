"""The layer under the engine modules, with no engine installed."""

import ast
import dataclasses
import logging
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import kvsidecar.engines
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.release import Release
from kvsidecar.engines._layer.settings import Settings
from rigs.harness import eventually

ENGINES = Path(kvsidecar.engines.__file__).parent


@dataclasses.dataclass(frozen=True)
class More(Settings):
    count: int | None = None
    switch: bool = False


@pytest.mark.parametrize("quoted", [False, True])
def test_a_value_means_the_same_with_quotes_and_without(quoted):
    given = {"timeout": 3, "weights_version": 7, "count": 64, "switch": True}
    given = {name: str(value) for name, value in given.items()} if quoted else given
    assert More.read(given) == More(timeout=3.0, weights_version="7", count=64, switch=True)


def test_a_setting_comes_from_the_engine_then_the_environment_then_its_default(monkeypatch):
    monkeypatch.setenv("KVSIDECAR_SOCKET", "/from/the/environment")
    monkeypatch.setenv("KVSIDECAR_TIMEOUT", " 5 ")
    monkeypatch.setenv("KVSIDECAR_WEIGHTS_VERSION", "")
    given = {"ours.socket": "/given", "ours.timeout": None, "count": "not ours"}
    assert More.read(given, prefix="ours.") == More(socket="/given", timeout=5.0)


@pytest.mark.parametrize(
    ("given", "shared", "message"),
    [
        ({"weight_version": "2"}, True, "no setting 'weight_version': did you mean 'weights_version'"),
        ({"colour": "red"}, False, "no setting 'colour': it has socket, timeout"),
        ({"timeout": "soon"}, False, "'timeout' must be a number, not 'soon'"),
        ({"count": 1.5}, False, "'count' must be a whole number"),
        ({"count": True}, False, "'count' must be a whole number"),
        ({"switch": "no"}, False, "'switch' must be true or false"),
    ],
)
def test_a_mistaken_setting_is_refused_by_name(given, shared, message):
    with pytest.raises(ValueError, match=message):
        More.read(given, shared=shared)


def test_an_engines_own_settings_are_left_alone_in_a_shared_mapping():
    assert More.read({"prefetch_threshold": 16, "count": 1}, shared=True) == More(count=1)


@pytest.fixture
def engine(sidecar):
    with EngineClient("model", Settings(sidecar.socket, timeout=10)) as engine:
        yield engine


def test_each_cause_is_logged_once_and_each_exception_counted(engine, sidecar, caplog):
    for request in range(3):
        with engine.guard:
            raise KeyError(request)
        with engine.guard:
            raise KeyError("another cause")
    assert [record.message.splitlines()[-1] for record in caplog.records] == [
        "KeyError: 0",
        "KeyError: 'another cause'",
    ]
    eventually(lambda: sidecar.stats()["engine_errors"] == 6)
    assert [(row["model"], row["engine_errors"]) for row in sidecar.stats()["traffic"]] == [("model", 6)]
    with pytest.raises(KeyboardInterrupt), engine.guard:
        raise KeyboardInterrupt


def test_what_was_counted_reaches_the_sidecar_after_an_outage_and_at_the_close(sidecar):
    with EngineClient("model", Settings(sidecar.socket, timeout=0.5)) as engine:
        sidecar.stop()
        assert engine.stats() == {}
        engine.count_loaded(128)
        sidecar.start()
        eventually(lambda: sidecar.stats()["hit_tokens"] == 128)
        engine.count_loaded(64)
    eventually(lambda: sidecar.stats()["hit_tokens"] == 192)


def test_a_task_that_raises_gives_its_fallback_and_the_lane_goes_on(engine):
    lane, proceed = engine.lane("test"), threading.Event()
    tasks = [lane.submit(work, "failed") for work in (proceed.wait, lambda: 1 / 0, lambda: "done", list)]
    assert tasks[3].cancel()
    threading.Timer(0.05, proceed.set).start()
    lane.drain()
    assert [task.result(timeout=0) for task in tasks[:3]] == [True, "failed", "done"]
    assert engine.stats()["engine_errors"] == 1


ANNOUNCE = """
import sys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.release import Release
from kvsidecar.engines._layer.settings import Settings
client = EngineClient("org/model\\n", Settings(sys.argv[1], timeout=float(sys.argv[2])))
client.announce("The module", Release("Engine", "1.0", "1.0"))
client.lookup([bytes(32)])
"""


@pytest.mark.parametrize("is_up", [True, False])
def test_the_start_up_line_shows_in_a_process_that_has_set_up_no_logging(sidecar, monkeypatch, is_up):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    if not is_up:
        sidecar.stop()
    command = [sys.executable, "-c", ANNOUNCE, sidecar.socket, "10" if is_up else "0.2"]
    (line,) = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr.splitlines()
    assert sidecar.socket in line and line.endswith(r"as the model 'org/model\n'")
    assert ("The module is connected" if is_up else "The module is not connected") in line
    assert (f"the pool '{sidecar.pool}' (0.0625 GiB)" in line) == is_up


@pytest.mark.parametrize(
    ("installed", "warnings"),
    [("1.9.0", 0), ("1.10.0", 0), ("1.10.0.post2+cpu", 0), ("1.10.1", 1), ("2.0.0rc1", 1), ("unknown", 1)],
)
def test_a_release_newer_than_any_tested_draws_one_warning(engine, caplog, installed, warnings):
    for _ in range(2):
        engine.announce("The module", Release("Engine", installed, newest_tested="1.10.0"))
    warned = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [message.split(",")[0] for message in warned] == [
        f"Engine {installed} is newer than 1.10.0"
    ] * warnings


def test_a_release_is_refused_with_the_name_of_all_that_it_lacks():
    release = Release("Engine", "1.0", newest_tested="1.0")
    # A method, a dataclass's field, an attribute that the constructor assigns, and a module's function.
    release.check(
        {"threading:Thread": "start _name", f"{Release.__module__}:Release": "engine", "os": "getpid"}
    )
    with pytest.raises(RuntimeError) as refusal:
        release.check({"threading:Thread": "start fly", "threading:Fibre": "start", "no.such.module": "name"})
    assert "Engine 1.0: it lacks threading:Thread.fly, threading:Fibre, no.such.module." in str(refusal.value)


def test_a_class_whose_import_fails_is_refused_by_name_and_the_others_load(tmp_path, monkeypatch):
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin/broken.py").write_text("from os import has_moved")
    (tmp_path / "plugin/sound.py").write_text("Sound = 'loaded'")
    monkeypatch.syspath_prepend(tmp_path)
    get = Release("Engine", "2.0", "1.0").exports("plugin", {"Broken": "broken", "Sound": "sound"})
    with pytest.raises(RuntimeError, match=r"Engine 2\.0: cannot import name 'has_moved'"):
        get("Broken")
    assert get("Sound") == "loaded"


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_layer_imports_no_engine_and_alone_makes_thread_pools():
    layer = list(ENGINES.glob("_layer/*.py"))
    packages = {name.split(".")[0] for file in layer for name in imported(file)}
    assert layer and not packages & {"vllm", "sglang", "lmcache", "transformers"}
    makers = [file.name for file in ENGINES.rglob("*.py") if "ThreadPoolExecutor" in file.read_text()]
    assert makers == ["lane.py"]
