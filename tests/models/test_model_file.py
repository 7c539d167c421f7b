"""A model file is read alone, checked before anything is built, and noticed when it changes."""

import json
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import hrn
from hrn.models import model_file
from hrn.models.model_file import FORMAT, load_model
from hrn.taxonomy import Taxonomy

FORMAT_1 = Path(__file__).parent.parent / "stored/format-1/model.safetensors"


@pytest.mark.parametrize(
    "change",
    [
        {"arguments": {"checkpoint_path": "other"}},
        {"arguments": {"pretrained": True, "pretrained_cfg_overlay": {"file": "other"}}},
        {"arguments": {"depth": 2_000_000}},
        {"arguments": {"embed_dim": 60_000}},
        {"arguments": {"img_size": 30_000}},
        {"architecture": "local-dir:other"},
        {"size": 30_000},
        {"resize": 30_000},
        {"width": 10**9},
    ],
    ids=str,
)
def test_a_backbone_cannot_read_other_files_or_outgrow_its_own(change, monkeypatch):
    """Format 1's header has no checksum, so it shows the check that every format passes."""
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("another file was read"))
    Path("other").touch()
    with FORMAT.reading(FORMAT_1) as (tensors, metadata):
        pass
    metadata["checksum"] = header(FORMAT_1)["__metadata__"]["checksum"]
    spec = json.loads(metadata["backbone"])
    spec |= change | {"arguments": spec["arguments"] | change.get("arguments", {})}
    save_file(tensors, "model.safetensors", metadata | {"backbone": json.dumps(spec)})
    with pytest.raises(hrn.HrnError, match=r"damaged(?!.*checksum)"):
        hrn.load("model.safetensors", "cpu")


def header(path):
    content = path.read_bytes()
    return json.loads(content[8 : 8 + struct.unpack("<Q", content[:8])[0]])


def flipped(content, place):
    changed = bytearray(content)
    changed[place] ^= 1
    Path("flipped").write_bytes(changed)
    return Path("flipped")


@pytest.mark.parametrize("text", [rb"mean\": [0", b"Amber spotted flyer", b'sion":"3'])
def test_a_header_that_still_parses_after_a_flipped_bit_is_refused(text, trained):
    content = trained.run.model.read_bytes()
    with pytest.raises(hrn.HrnError, match="checksum does not match"):
        load_model(flipped(content, content.index(text) + len(text) - 1))


def test_a_flipped_bit_in_any_byte_of_a_file_is_refused():
    FORMAT.write(Path("whole"), {"a": torch.ones(2), "b": torch.arange(2)}, {"name": "raven"})
    content = Path("whole").read_bytes()
    with FORMAT.reading(Path("whole")) as (_, metadata):
        assert metadata["name"] == "raven"
    for place in range(len(content)):
        with pytest.raises(hrn.HrnError), FORMAT.reading(flipped(content, place)):
            pass


def test_a_loaded_model_does_not_change_with_its_file(trained, picture):
    path = Path(shutil.copy(trained.run.model, "model.safetensors"))
    classifier = hrn.load(path, "cpu")
    before = [tensor.clone() for tensor in classifier.model.state_dict().values()]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert all(map(torch.equal, classifier.model.state_dict().values(), before))


def test_names_too_long_for_a_file_are_refused_before_training(quick, monkeypatch):
    model_file.require_storable(Taxonomy("a", [["é" * 250 + str(n)] for n in range(20_000)]))
    monkeypatch.setattr(model_file, "_MOST_TREE_BYTES", 100)
    with pytest.raises(hrn.HrnError, match="Shorten the names"):
        hrn.train(**quick, out="run")
    assert not Path("run").exists()
