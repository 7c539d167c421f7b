import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import hrn
from hrn.config import SMALL_VIT
from hrn.encoders.backbone import pretrained_backbone
from hrn.training.setup import resolve


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 2}),  # two class tokens, in a subclass
        ("cait_xxs24_224", {"depth": 1}),  # blocks that take the class token apart
        ("swin_tiny_patch4_window7_224", {"depths": [1] * 4, "embed_dim": 24}),  # channels last
        ("test_vit", {"drop_path_rate": 0.1}),
    ],
)
def test_other_timm_families_train_reload_and_explain(architecture, arguments, quick):
    model = timm.create_model(architecture, **arguments)
    timm.models.save_for_hf(model, "weights", model_args=arguments, safe_serialization=True)
    trained = hrn.train(**quick | {"backbone": "local-dir:weights"})
    loaded, photo = hrn.load(device="cpu"), quick["data"].parent / "photos/0000.jpg"
    np.testing.assert_allclose(loaded.probabilities(photo), trained.probabilities(photo), atol=1e-6)
    assert loaded.explain(photo).maps.shape == (3, 64, 64)


def saved(architecture, **arguments):
    model = timm.create_model(architecture, **arguments)
    timm.models.save_for_hf(model, "weights", model_args=arguments, safe_serialization=True)
    return "local-dir:weights"


def test_downloaded_weights_are_read_without_asking_the_hub(tmp_path, monkeypatch):
    repository = tmp_path / "models--timm--test_resnet.r160_in1k"
    for folder in ("refs", "snapshots/abc"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    published = timm.create_model("test_resnet")
    save_file(published.state_dict(), repository / "snapshots/abc/model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("timm.models._hub.hf_hub_download", None)
    backbone = pretrained_backbone("test_resnet.r160_in1k", 32)
    assert torch.equal(backbone.model.conv1[0].weight, published.conv1[0].weight)


def test_a_densenet_is_fine_tuned(quick):
    backbone = saved("densenet121", block_config=[1, 1], growth_rate=4)
    trained = hrn.train(**quick | {"backbone": backbone, "recipe": "finetune"}, epochs=1)
    photos = sorted(quick["data"].parent.glob("photos/*"))[::20]
    assert any(trained.explain(photo).maps.any() for photo in photos)


@pytest.mark.parametrize("architecture", ["crossvit_tiny_240", "coat_tiny", "pit_ti_224"])
def test_a_backbone_without_one_map_is_refused_by_name(architecture):
    with pytest.raises(hrn.HrnError, match="no single feature map"):
        pretrained_backbone(saved(architecture), 224)


def test_a_config_for_transformers_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Dinov2Model"]}')
    with pytest.raises(hrn.HrnError, match="transformers"):
        resolve(backbone=f"local-dir:{tmp_path}")


@pytest.mark.parametrize(
    ("name", "size"), [("vit_small_patch16_dinov3", 256), ("resnet18", 308), (SMALL_VIT, 308)]
)
def test_the_default_size_yields_to_one_that_the_backbone_takes(name, size):
    assert resolve(backbone=name, device="cpu")[0].image_size == size
