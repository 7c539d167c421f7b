import json

import numpy as np
import open_clip
import pytest
import timm
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from hrn import devices
from hrn.encoders import clip
from hrn.encoders.backbone import pretrained_backbone
from hrn.encoders.encoder import Encoder
from hrn.encoders.fusion import fused
from hrn.encoders.names import TextTower, prompt
from hrn.taxonomy import Taxonomy, stand_in

TREE = Taxonomy(["family", "species"], [("Corvidae", "blue_jay"), ("Corvidae", "raven")])


@torch.no_grad()
def test_both_towers_equal_open_clips(tiny_clip, tiny_vit, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    theirs = open_clip.create_model(tiny_clip).eval()
    encoder = Encoder([pretrained_backbone(name, 32) for name in (tiny_vit, tiny_clip)])
    tower, ours = TextTower.of(encoder, f"{tiny_vit}+{tiny_clip}"), encoder.backbones[1]
    pictures = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
    features = np.hstack([backbone.extract(pictures).features for backbone in encoder.backbones])
    pixels = (torch.tensor(pictures).permute(0, 3, 1, 2) - ours.mean) / ours.std
    images = theirs.encode_image(pixels, normalize=True)
    torch.testing.assert_close(
        tower.photos(torch.tensor(features)), images.half(), atol=2e-3, rtol=0
    )
    tokens = open_clip.get_tokenizer(tiny_clip)([prompt(TREE, node) for node in range(3)])
    for _ in ("computed", "stored"):
        texts = tower.nodes(TREE, range(3), devices.CPU)
        torch.testing.assert_close(texts, theirs.encode_text(tokens, normalize=True))
    assert TextTower.of(Encoder(encoder.backbones[:1]), tiny_vit) is None


def test_a_published_tokenizer_cleans_pads_and_truncates(tmp_path):
    text = {"hf_tokenizer_name": "any", "context_length": 3}
    text["tokenizer_kwargs"] = {"clean": "canonicalize"}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": {"text_cfg": text}}))
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    published = Tokenizer(models.WordLevel({"?": 0, "blue": 1, "jay": 2, "<pad>": 3}, "?"))
    published.pre_tokenizer = pre_tokenizers.Whitespace()
    published.save(str(tmp_path / "tokenizer.json"))
    tokens = clip._tokenizer(f"local-dir:{tmp_path}")(["Blue jay.", "jay jay jay blue"])
    assert tokens.tolist() == [[1, 2, 3], [2, 2, 2]]


def test_a_prompt_has_plain_words():
    tree = Taxonomy("abc", [("bird", stand_in("bird", "b"), "blue_jay"), ("fish",)])
    assert "blue jay" in prompt(tree, len(tree) - 1)
    assert stand_in("bird", "b") not in prompt(tree, len(tree) - 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu"])
@torch.no_grad()
def test_a_fused_vit_equals_the_plain_one(dtype, tolerance, activation):
    if dtype == torch.bfloat16 and devices.fast_dtype(devices.CPU) != dtype:
        pytest.skip("this processor has no bf16")
    torch.manual_seed(0)
    plain = timm.create_model("test_vit", img_size=32, depth=2, act_layer=activation).eval()
    for name, parameter in plain.blocks.named_parameters():
        parameter.normal_(0, 1 if "gamma" in name or "norm" in name else 0.15)
    pixels = torch.randn(3, 3, 32, 32)
    expected = plain.forward_features(pixels)
    found = fused(plain, dtype).forward_features(pixels.to(dtype)).float()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    assert torch.equal(plain.forward_features(pixels), expected)
