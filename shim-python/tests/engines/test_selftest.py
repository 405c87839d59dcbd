"""`python -m kvsidecar.selftest` on the CPU. Its checks for a CUDA device cannot run here."""

import json
import os
import subprocess
import sys

import pytest

import kvsidecar
from kvsidecar.selftest import _rig, _speeds
from kvsidecar.selftest.__main__ import main


@pytest.mark.slow
def test_it_passes_with_a_sidecar_of_its_own_whatever_the_environment_names(sidecar, tmp_path):
    environment = os.environ | {
        "KVSIDECAR_SOCKET": sidecar.socket,
        "KVSIDECAR_TIER": f"file://{tmp_path}?size=1GiB",
    }
    command = [sys.executable, "-m", "kvsidecar.selftest", "--device", "cpu", "--json"]
    report = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    statuses = [(check["status"], check["detail"] == "it needs a CUDA device") for check in report["checks"]]
    assert report["passed"] and sorted(statuses) == [("ok", False)] * 6 + [("skipped", True)] * 4
    assert len({(speed["piece_bytes"], speed["direction"]) for speed in report["speeds"]}) == 7 * 3
    assert (sidecar.stats()["written_bytes"], list(tmp_path.iterdir())) == (0, [])


def test_one_wrong_byte_fails_each_check_that_meets_it_and_the_status_is_1(monkeypatch, capsys):
    monkeypatch.setitem(_rig.POOL_BYTES, "cpu", 64 << 20)
    monkeypatch.setattr(_speeds, "_ROUNDS", 1)

    def corrupting(store):
        def corrupt(client, keys, buffers):
            kvsidecar.Transfer.wait(transfer := submit(client, keys, buffers))
            memoryview(client.view(keys, writable=True)[-1])[0] ^= 0xFF
            return transfer if store is submit else transfer.wait()

        return corrupt

    submit = kvsidecar.Client.submit_put
    monkeypatch.setattr(kvsidecar.Client, "put", corrupting(kvsidecar.Client.put))
    monkeypatch.setattr(kvsidecar.Client, "submit_put", corrupting(submit))
    assert main(["--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("FAILED") and "CheckFailed" in line for line in lines) >= 5
    assert any(line.startswith("FAILED  strided loads") and "other bytes" in line for line in lines)
    assert "skipped registration: it needs a CUDA device" in lines
    assert lines[-1] == "FAILED"


@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "torch finds no CUDA device"), ("cpu", "the sidecar did not start:\n")]
)
def test_a_machine_that_cannot_run_it_is_told_why(monkeypatch, capsys, device, cause):
    monkeypatch.setitem(_rig.POOL_BYTES, "cpu", 1 << 42)
    assert main(["--device", device]) == 2
    assert cause in capsys.readouterr().err
