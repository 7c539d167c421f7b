import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, data folder and cache."""
    monkeypatch.setenv("HRN_CACHE_DIR", str(tmp_path / "hrn-cache"))
    monkeypatch.setenv("HRN_DATA_DIR", str(tmp_path / "hrn-data"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def short_runs(request, monkeypatch):
    """Most tests only need some model. Two folds and an empty report take a third of the time."""
    if "quick" not in request.fixturenames or "seeded" in request.node.nodeid:
        return
    monkeypatch.setattr("hrn.fitting.folds.ENOUGH_HELD_OUT", 25)
    if not any(word in request.node.nodeid for word in ("report", "cnn2graph", "awkward", "depth")):
        monkeypatch.setattr("hrn.training.saving.illustrations", lambda *_: {})
        monkeypatch.setattr("hrn.training.saving.write_report", lambda path, *_, **__: path.touch())


@pytest.fixture(scope="session")
def real_data():
    if "HRN_TEST_DATA" not in os.environ:
        pytest.skip("HRN_TEST_DATA names no folder of real photos")
    return Path(os.environ["HRN_TEST_DATA"])


@pytest.fixture
def picture():
    """A smooth picture for each seed, unlike that of any other."""

    def draw(seed, size=(48, 32)):
        blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
        return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)

    return draw


@pytest.fixture
def save(picture):
    """Write a picture as a file that looks as if it had been there for a while."""

    def write(name, seed):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        (seed if isinstance(seed, Image.Image) else picture(seed)).save(path)
        os.utime(path, (1e9, 1e9))
        return path

    return write


@pytest.fixture
def hrn_cli(monkeypatch, capsys):
    """Run the command line in this process."""
    from hrn_cli.main import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["hrn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(exit_code=stop.value.code or 0, stdout=stdout, stderr=stderr)

    return run


def _offline_backbone(architecture, folder):
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model(architecture)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """A `--backbone` with random weights, which needs no download."""
    return _offline_backbone("test_vit", tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    return _offline_backbone("test_resnet", tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """An open_clip model with random weights and both towers."""
    import json

    import open_clip
    import torch
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("clip")
    vision = {"image_size": 32, "patch_size": 16, "width": 32, "head_width": 16, "layers": 2}
    text = {"context_length": 16, "width": 16, "heads": 2, "layers": 1}
    settings = {"embed_dim": 24, "vision_cfg": vision, "text_cfg": text}
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**settings).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": settings}))
    return f"local-dir:{folder}"


@pytest.fixture
def tiny_auto(tiny_vit, tiny_clip, monkeypatch):
    """`--backbone auto` chooses among tiny backbones."""
    monkeypatch.setattr("hrn.encoders.pretrained.SMALL_VIT", tiny_vit)
    monkeypatch.setattr("hrn.encoders.pretrained.BASE_VIT", tiny_vit)
    monkeypatch.setattr("hrn.encoders.pretrained.SIGLIP", tiny_clip)
    monkeypatch.setattr("hrn.encoders.pretrained._FURTHER_SIZE", 32)


@pytest.fixture(scope="session")
def creatures(tmp_path_factory):
    """A label table of 3 orders, 6 families and 12 species: 96 training and 48 test pictures."""
    from hrn.data.synthetic import draw_creatures

    return draw_creatures(tmp_path_factory.mktemp("creatures"), per_species=12, size=64)


@pytest.fixture(scope="session")
def quick(creatures, tiny_resnet):
    """Settings with which `hrn.train` takes about a second."""
    backbone = {"backbone": tiny_resnet, "image_size": 64}
    return {"data": creatures, "recipe": "frozen", "device": "cpu", **backbone}


@pytest.fixture(scope="session")
def trained(quick, tmp_path_factory):
    """A finished run's classifier. Tests must leave its folder as it is."""
    import hrn

    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HRN_CACHE_DIR", str(folder / "cache"))
        return hrn.train(**quick, relabel=0.25, out=folder / "run")


@pytest.fixture(scope="session")
def random_tree():
    """Makes a seeded tree of one to five levels, whose branches end at different depths."""
    from hrn.taxonomy import Taxonomy

    def make(seed):
        rng = np.random.default_rng(seed)
        depth = rng.integers(1, 6)
        paths = [rng.choice(list("abc"), rng.integers(1, depth + 1)).tolist() for _ in range(12)]
        return Taxonomy([f"level{level}" for level in range(depth)], [["a"], ["b"], *paths])

    return make


@pytest.fixture(scope="session")
def blobs():
    """Makes features of a tree's leaves: (features [P, 32], leaves [P]); siblings lie close."""
    import torch

    def make(tree, per_leaf, seed=0, spread=0.5):
        steps = np.random.default_rng(0).normal(size=(len(tree) + 1, 32))
        steps[-1] = 0
        leaves = np.repeat(tree.leaves, per_leaf)
        noise = np.random.default_rng(seed + 1).normal(0, spread, (len(leaves), 32))
        features = steps[tree.ancestors[leaves]].sum(axis=1) + noise
        return torch.tensor(features, dtype=torch.float32), torch.tensor(leaves)

    return make
