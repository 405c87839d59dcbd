"""The checksum of weights in memory, the watch on them, and which hits are audited."""

import gc
import time
import weakref

import pytest
import torch

from kvsidecar.engines._layer import checksum, watch
from kvsidecar.engines._layer.audit import Audits, compared_chunks
from kvsidecar.engines._layer.checkpoint import Load
from kvsidecar.engines._layer.files import LoadedFiles
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import Unseen


def of(tensor):
    return checksum.of_tensors({"weight": tensor})


def test_the_checksum_never_changes():
    assert of(torch.arange(600_001, dtype=torch.int16))[:16] == "d38b5a196b422492"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_the_checksum_depends_on_each_values_sign_and_place(dtype):
    weight = torch.randn(700, 1024, generator=torch.Generator().manual_seed(0))
    signs, one = weight.clone(), weight.clone()
    signs[:64] *= -1
    one[-1, -1] += 1
    moved = [weight.flip(0), weight.flip(1), weight.roll(64, 0), weight.view(1024, 700), weight.t()]
    sums = [of(tensor.to(dtype)) for tensor in [weight, signs, one, *moved]]
    assert len(set(sums)) == len(sums)


def test_the_checksum_takes_any_size_and_offset_and_refuses_what_is_not_there():
    data = torch.arange(200, dtype=torch.uint8)
    assert of(data[3:106]) == of(data[3:106].clone()) != of(data[3:107])
    assert of(data[::2]) == of(data[::2].contiguous())
    assert len({of(data[:0]), of(torch.tensor(0.0)), of(torch.tensor(1.0)), of(torch.tensor(True))}) == 4
    with pytest.raises(Unseen, match="weight is offloaded"):
        of(torch.empty(1, device="meta"))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))


def replace(layer):
    layer.weight = torch.nn.Parameter(layer.weight.clone())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.mul_(1.0001),
        lambda model: model[0].weight.data[77].neg_(),
        lambda model: model[1].weight.data.add_(1),
        lambda model: model.half(),
        lambda model: model[0].weight.untyped_storage().resize_(0),
        lambda model: replace(model[2]),
        lambda model: delattr(model[2], "bias"),
    ],
)
def test_a_check_sees_a_rewritten_row_or_tensor_at_once(model, change, monkeypatch):
    monkeypatch.setattr(watch, "_SWEEP_SHARE", 0)
    weights = watch.Watch(watch.parameters(model))
    assert weights.check().passed()
    change(model)
    assert not weights.check().passed()


def test_checks_come_to_see_a_single_value(model, monkeypatch):
    weights, clock = watch.Watch(watch.parameters(model)), time.monotonic()
    monkeypatch.setattr(weights, "_piece_seconds", 0.001)
    seconds = iter(range(1, 100))
    monkeypatch.setattr(watch.time, "monotonic", lambda: clock + next(seconds))
    assert all(weights.check().passed() for _ in range(20))
    model[0].weight.data[1234, 567] += 1e-4
    assert not all(weights.check().passed() for _ in range(20))


def test_a_watch_keeps_no_replaced_weight_alive(model):
    weights, old = watch.Watch(watch.parameters(model)), weakref.ref(model[0].weight.untyped_storage())
    model.half()
    gc.collect()
    assert old() is None and not weights.check().passed()


@pytest.mark.parametrize(
    ("share", "audited"), [(0, []), (0.001, [10, 1010, 2010]), (0.1, list(range(10, 2501, 10)))]
)
def test_the_tenth_hit_is_audited_and_from_then_on_the_share(share, audited):
    audits = Audits(None, share)
    assert [hit for hit in range(1, 2501) if audits.choose()] == audited


def test_an_audit_compares_a_hits_first_and_last_chunks_and_few_between():
    assert [compared_chunks(chunks) for chunks in (1, 2, 1000)] == [[0], [0, 1], [0, 333, 666, 999]]


@pytest.mark.parametrize("weights_cache", ["hub", "download_dir"])
def test_a_hub_models_files_are_known_unless_its_branch_may_have_moved_since_the_load(
    tmp_path, monkeypatch, weights_cache
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    download_dir = None if weights_cache == "hub" else str(tmp_path / weights_cache)

    def loaded(revision, began, source="org/model"):
        load = Load(source, revision, began, download_dir=download_dir)
        found = LoadedFiles(load, Settings(str(tmp_path / "socket")), lambda content: False)()
        return found and found.content

    def download(commit):
        """It gives the fingerprint of a plain folder with the same files."""
        for cache, name in [("hub", "config.json"), (weights_cache, "model.safetensors")]:
            repository = tmp_path / cache / "models--org--model"
            files = [
                repository / "snapshots" / commit / name,
                repository / "refs/main",
                tmp_path / commit / name,
            ]
            for file in files:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(commit)
        return loaded(None, after, str(tmp_path / commit))

    before, after = time.time() - 60, time.time() + 60
    assert loaded(None, after) is None
    first = download("a" * 40)
    assert loaded(None, before) == first
    second = download("b" * 40)
    assert first != second
    assert [loaded(None, before), loaded("main", after), loaded("a" * 40, before)] == [None, second, first]
