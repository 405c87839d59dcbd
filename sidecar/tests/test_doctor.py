import json
import os
import signal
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


def doctor(*flags):
    ended = subprocess.run([BINARY, "doctor", *flags], capture_output=True, text=True, timeout=60)
    return ended.returncode, ended.stdout + ended.stderr


def test_a_sound_set_up_passes_every_check(make_sidecar, tmp_path):
    report = accepted(make_sidecar(http=f"127.0.0.1:{free_port()}", tier=f"file://{tmp_path}?size=1MiB"))
    names = "socket,http,pool,medium,permissions,format,volume,memory,reuse,numa,huge pages,memlock,tier"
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
    status, report = doctor(*sidecar.command(size="4TiB")[2:])
    assert status == 1 and "see volume, memory" in report
    assert (verified(client, chain("a", 4), MIB), client.stats()["epoch"]) == (4, 1)


def test_beside_a_running_sidecar_it_checks_that_one_with_or_without_its_flags(make_sidecar, tmp_path):
    down = f"valkey://127.0.0.1:{free_port()}"
    sidecar = make_sidecar(
        http=f"127.0.0.1:{free_port()}", tier=f"file://{tmp_path}?size=64MiB {down}"
    ).start()
    with sidecar.client() as client:
        store(client, chain("a", 4), MIB)
    eventually(lambda: sidecar.stats()["tiers"][0]["up"] and sidecar.stats()["tiers"][1]["last_error"])
    for flags in sidecar.command()[2:], ["--socket", sidecar.socket, "--http", "off"]:
        status, report = doctor(*flags)
        assert status == 0 and report.endswith("the sidecar is running, and would start again\n"), report
        assert "has 4 chunks" in line(report, "pool") and line(report, "format").startswith("ok")
        assert line(report, f"tier         file://{tmp_path}").startswith("ok")
        assert f"{down} is down for the running sidecar" in report
        assert all(down in text for text in report.splitlines() if text.startswith("warn"))


def test_a_running_sidecar_excuses_only_its_own_socket_pool_and_address(sidecar):
    def failed(**change):
        return doctor(*sidecar.command(**change)[2:])[1].splitlines()[-1].partition("see ")[2]

    assert failed(pool=sidecar.directory / "another") == "socket"
    assert failed(socket=sidecar.directory / "another") == "pool"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert failed(http=f"127.0.0.1:{taken.getsockname()[1]}") == "http"


def test_a_sidecar_that_does_not_answer_is_a_failure(sidecar):
    sidecar.process.send_signal(signal.SIGSTOP)
    status, report = doctor(*sidecar.command()[2:])
    sidecar.process.send_signal(signal.SIGCONT)
    assert status == 1 and "did not answer" in line(report, "socket")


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


def model(model_type, layers, **fields):
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}
    return {"model_type": model_type, "num_hidden_layers": layers, **heads, **fields}


LLAMA_70B = model("llama", 80)
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
COMPRESSED = {"head_dim": 512, "index_head_dim": 128, "compress_rates": {"sparse": 4}}


def sized(make_sidecar, folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return doctor("--model", folder, *make_sidecar(size="200GiB").command()[2:])[1]


@pytest.mark.parametrize(
    ("config", "answer"),
    [
        (LLAMA_70B, "320.0 KiB at 16 bits, so 200.0 GiB hold 655360 tokens, or 1310720 at 8 bits\n"),
        (model("deepseek_v3", 61, **LATENT), "a token takes 68.6 KiB"),
        (
            model("gpt_oss", 80, head_dim=64, layer_types=["sliding_attention", "full_attention"] * 40),
            "hold 2621440 tokens, or 5242880 at 8 bits; that leaves out the windows or states of 40 layers",
        ),
        (model("falcon", 80, multi_query=True), "a token takes 40.0 KiB"),
        (model("qwen2", 8, sliding_window=4096, use_sliding_window=False), "a token takes 32.0 KiB"),
        (LLAMA_70B | {"num_key_value_heads": 0}, "num_key_value_heads is not a whole number"),
        ([], "it is no JSON object"),
    ],
)
def test_a_models_config_gives_the_tokens_that_the_pool_holds(make_sidecar, tmp_path, config, answer):
    assert answer in sized(make_sidecar, tmp_path, config)


@pytest.mark.parametrize(
    ("config", "token_bytes"),
    [
        ({"text_config": model("gemma3_text", 26, head_dim=256, sliding_window=512)}, 4 * 8192),
        ({"text_config": model("llama4_text", 8, head_dim=128, attention_chunk_size=8192)}, 2 * 4096),
        (model("qwen3_next", 12, head_dim=256), 3 * 8192),
        (model("nemotron_h", 6, head_dim=128, hybrid_override_pattern="M-M*E*"), 2 * 4096),
        (model("nemotron_h", None, head_dim=128, layers_block_type=["mamba", "moe", "attention"]), 4096),
        (model("bamba", 32, attn_layer_indices=[9], time_step_limit=[0, float("inf")]), 4096),
        (model("kimi_linear", 8, **LATENT, linear_attn_config={"full_attn_layers": [4, 8]}), 2 * 1152),
        (model("deepseek_v32", 20, **LATENT, index_head_dim=128), 20 * (1152 + 132)),
        (model("deepseek_v4", 4, head_dim=512, index_head_dim=128, compress_ratios=[0, 4, 128, 4, 4]), 648),
        (model("deepseek_v4", 2, **COMPRESSED, layer_types=["sliding_attention", "sparse"]), 320),
    ],
)
def test_a_token_takes_only_what_its_architecture_keeps_of_it(make_sidecar, tmp_path, config, token_bytes):
    figure = f"{token_bytes / 1024:.1f} KiB" if token_bytes > 1024 else f"{token_bytes} B"
    assert f"a token takes {figure} " in sized(make_sidecar, tmp_path, config)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (model("next_years", 80), 'the architecture "next_years" is not known'),
        (model(None, 80), "the config has no model_type"),
        (model("gemma3_text", 26), "the config has no head_dim"),
        (model("mistral", 32, sliding_window=4096), "its layers have a sliding window"),
        (model("llama", 1, layer_types=["novel"]), 'a layer of the kind "novel" is not known'),
        (model("llama", 1, layer_types=["mamba"]), "no layer keeps every token"),
        (model("llama", 80, num_kv_shared_layers=40), "the config has num_kv_shared_layers"),
    ],
)
def test_a_config_that_does_not_give_the_figure_gets_none(make_sidecar, tmp_path, config, reason):
    answer = line(sized(make_sidecar, tmp_path, config), "model")
    assert answer.startswith("warn") and f"cannot tell what a token takes, since {reason}" in answer
