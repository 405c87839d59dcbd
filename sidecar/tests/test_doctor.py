import json
import os
import socket
import struct
import subprocess

import pytest

from doctoring import accepted, refused
from rigs.chunks import MIB, chain, store, verified
from rigs.harness import BINARY, eventually, free_port


def line(report, name):
    (found,) = (line for line in report.splitlines() if line[6:].startswith(name))
    return found


def test_a_sound_set_up_passes_every_check(make_sidecar, tmp_path):
    report = accepted(make_sidecar(http=f"127.0.0.1:{free_port()}", tier=f"file://{tmp_path}?size=1MiB"))
    names = "socket,http,pool,permissions,format,volume,memory,reuse,numa,huge pages,memlock,tier"
    assert all(line(report, name).startswith("ok") for name in names.split(",")), report


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"size": "4TiB"}, "shm_size"),
        ({"page_size": "3000"}, "power of two"),
        ({"pool": "/no/such/pool"}, "/no/such"),
        ({"pool": "/dev/shm"}, "must name a file"),
        ({"pool": "/dev/dax99.9"}, "there is no device"),
        ({"pool": "/dev/null"}, "not a DAX device"),
        ({"pool_offset": "2MiB"}, "--pool-offset needs a DAX device"),
        ({"socket": "/no/such/socket"}, "bad --socket"),
        ({"numa": "999"}, "NUMA node"),
        ({"tier": "ftp://127.0.0.1"}, "bad tier"),
        ({"tier": "file:///var/tmp"}, "size cap"),
    ],
    ids=str,
)
def test_what_serve_refuses_doctor_refuses(make_sidecar, change, cause):
    refused(make_sidecar(), cause, **change)


def test_reuse_filters_past_the_address_space_are_refused(make_sidecar):
    sidecar, limited = make_sidecar(), ["prlimit", f"--as={3 << 30}"]
    refused(sidecar, "address space (ulimit -v)", limited, reuse_chunks="1G", reuse_error="0.000001")
    accepted(sidecar, limited)
    with sidecar.client() as client:
        assert client.lookup([bytes(32)]) == 0
        eventually(lambda: client.stats()["reuse"]["unique_chunks"] == 1)


def test_paths_and_addresses_that_are_taken_are_refused(make_sidecar, tmp_path):
    sidecar = make_sidecar()
    (precious := tmp_path / "thesis").write_text("years of work")
    refused(sidecar, "not a socket", socket=precious)
    refused(sidecar, "not a pool", pool=precious)
    refused(sidecar, "--reuse-dir", reuse_dir=precious)
    refused(sidecar, "a path of its own", pool=sidecar.socket)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused(sidecar, "--http", http=f"127.0.0.1:{taken.getsockname()[1]}")


def test_every_problem_is_listed_and_a_running_sidecar_is_not_disturbed(sidecar, client):
    store(client, chain("a", 4), MIB)
    command = [BINARY, "doctor", *sidecar.command(size="4TiB")[2:]]
    doctor = subprocess.run(command, capture_output=True, text=True)
    assert doctor.returncode == 1 and "see socket, pool, volume, memory" in doctor.stderr
    assert (verified(client, chain("a", 4), MIB), client.stats()["epoch"]) == (4, 1)


def test_a_resize_is_a_warning_and_a_newer_format_a_failure(sidecar):
    sidecar.stop()
    assert line(accepted(sidecar, size="32MiB"), "format").startswith("warn")
    sidecar.stop()
    with sidecar.control.open("r+b") as control:
        os.pwrite(control.fileno(), struct.pack("<Ii", 4, ~4), 8)
    refused(sidecar, "has format 4")


def test_a_tier_that_is_down_is_a_warning_without_its_password(make_sidecar, tmp_path):
    (tmp_path / "file").touch()
    tiers = f"file://{tmp_path}/file?size=1MiB valkey://:hunter2@127.0.0.1:{free_port()}"
    report = accepted(make_sidecar(tier=tiers))
    assert report.count("cannot be used now") == 2 and "hunter2" not in report


def test_a_reader_that_has_left_does_not_hide_a_failure(make_sidecar):
    reader, writer = os.pipe()
    os.close(reader)
    command = [BINARY, "doctor", *make_sidecar(size="4TiB").command()[2:]]
    assert subprocess.run(command, stdout=writer).returncode == 1
    os.close(writer)


LLAMA_70B = {
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "hidden_size": 8192,
}
DEEPSEEK_V3 = {
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}
HYBRID = {
    "text_config": LLAMA_70B | {"head_dim": 64, "layer_types": ["sliding_attention", "full_attention"] * 40}
}


@pytest.mark.parametrize(
    ("config", "answer"),
    [
        (LLAMA_70B, "320.0 KiB at 16 bits, so 200.0 GiB hold 655360 tokens, or 1310720 at 8 bits\n"),
        (DEEPSEEK_V3, "a token takes 68.6 KiB"),
        (
            HYBRID,
            "hold 2621440 tokens, or 5242880 at 8 bits; that leaves out the windows or states of 40 layers",
        ),
        (LLAMA_70B | {"time_step_limit": [0, float("inf")], "attn_layer_indices": [9]}, "which some are not"),
        (LLAMA_70B | {"multi_query": True}, "a token takes 40.0 KiB"),
        (LLAMA_70B | {"num_key_value_heads": 0}, "num_key_value_heads is not a whole number"),
        ([], "it has no num_hidden_layers"),
    ],
)
def test_a_models_config_gives_the_tokens_that_the_pool_holds(make_sidecar, tmp_path, config, answer):
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [BINARY, "doctor", "--model", tmp_path, *make_sidecar(size="200GiB").command()[2:]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert answer in result.stdout + result.stderr
