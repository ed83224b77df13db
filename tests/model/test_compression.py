import gzip
import json
import time
from compression import zstd
from pathlib import Path

import numpy as np
import pytest

import mpigbdt
from mpigbdt.errors import InputError
from mpigbdt.files import add_path_tag
from mpigbdt.model import compression
from tests.support.random_models import make_random_model

CODECS = {".gz": gzip, ".zst": zstd}


@pytest.fixture(params=CODECS)
def path(request, tmp_path):
    """Return the path of a compressed model, beside its uncompressed copy model.json."""
    model = make_random_model(leaves=20)
    model.save(tmp_path / "model.json")
    model.save(tmp_path / f"model.json{request.param}")
    return tmp_path / f"model.json{request.param}"


def test_a_compressed_model_holds_the_plain_file_and_no_name_or_time(path, monkeypatch):
    assert CODECS[path.suffix].decompress(path.read_bytes()) == path.with_suffix("").read_bytes()
    monkeypatch.setattr(time, "time", lambda: 1e9)
    other_path = path.with_name(f"other.json{path.suffix}")
    mpigbdt.load(path).save(other_path)
    assert other_path.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:5],
        lambda content: content[: len(content) // 2],
        lambda content: content[:-1],
        lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: b'{"format_version": 2}',
    ],
)
def test_a_damaged_compressed_model_is_rejected(path, corrupt):
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} is damaged or truncated"):
        mpigbdt.load(path)


def test_a_file_that_expands_past_the_limit_is_rejected(path, monkeypatch):
    monkeypatch.setattr(compression, "_MIN_EXPANSION_LIMIT", 1000)
    assert mpigbdt.load(path).trees
    path.write_bytes(CODECS[path.suffix].compress(b"{" + b" " * 10**7))
    with pytest.raises(InputError, match=r"expands to more than .* decompress it first"):
        mpigbdt.load(path)


def test_a_tag_precedes_both_suffixes():
    assert add_path_tag(Path("a/model.json.zst"), "old1") == Path("a/model.old1.json.zst")


@pytest.mark.parametrize("suffix", CODECS)
def test_training_writes_and_extends_a_compressed_model(suffix, tmp_path):
    x = np.arange(100.0)
    path = tmp_path / f"model.json{suffix}"
    data = {"train": {"x": x, "y": np.sin(x)}, "target": "y"}
    mpigbdt.train({"data": data, "model": {"rounds": 2}, "output": path})
    mpigbdt.train(
        {"data": data, "model": {"rounds": 1, "init_model": str(path)}, "output": f"{path}{suffix}"}
    )
    assert len(json.loads(CODECS[suffix].decompress(Path(f"{path}{suffix}").read_bytes()))["trees"]) == 3
    assert len(list(tmp_path.iterdir())) == 2
