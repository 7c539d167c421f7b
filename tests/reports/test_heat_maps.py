import numpy as np
import pytest
import torch
from pytorch_grad_cam import GradCAM, HiResCAM

import hrn
from hrn.images.photo import Photo
from hrn.reports.heat_maps import activation_maps, heat_maps


@pytest.mark.parametrize("name", ["tiny_vit", "tiny_resnet"])
def test_maps_match_one_plain_call_per_node(name, quick, request, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    model = hrn.train(**quick | {"backbone": request.getfixturevalue(name)}).model
    backbone, method = model.encoder.backbones[0], model.head.method
    picture, nodes = (
        np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1"),
        [0, 4, 20],
    )
    pixels = torch.tensor(picture).permute(2, 0, 1)[None].float()
    fast = heat_maps(model, Photo(picture), backbone.embed(pixels).detach(), nodes)

    def log_odds(node):
        def target(outputs):
            logits = model.calibration.logits(method.index, method.evidence(outputs[None]))[0]
            inside = torch.from_numpy(model.tree.contains(node, np.arange(len(model.tree))))
            return logits[inside].logsumexp(0) - logits[~inside].logsumexp(0)

        return target

    monkeypatch.setattr(model, "forward", lambda pixels: model.head(backbone.embed(pixels)))
    inner = backbone.model
    kind, layer = (HiResCAM, inner.blocks[-1].norm1) if "vit" in name else (GradCAM, inner.layer4)
    with kind(model, [layer], backbone.as_image) as cam:
        slow = np.concatenate([cam(pixels, [log_odds(node)]) for node in nodes])
    np.testing.assert_allclose(fast, slow, atol=2e-3)
    assert abs(fast[0] - fast[2]).max() > 0.1


def test_the_backbone_can_encode_while_it_is_mapped(trained):
    backbone, pixels, seen = trained.model.encoder.backbones[0], torch.ones(1, 3, 64, 64), []

    def evidence(pooled):
        seen.append(len(backbone.embed(pixels)))
        return pooled[:, :3]

    assert activation_maps(backbone, pixels, evidence, 3).shape == (3, 64, 64)
    assert seen == [1] and all(weights.grad is None for weights in backbone.parameters())


def test_explaining_works_under_inference_mode(trained, creatures):
    photo = creatures.parent / "photos/0000.jpg"
    with torch.inference_mode():
        maps = hrn.load(trained.run.folder, "cpu").explain(photo).maps
    np.testing.assert_allclose(maps, trained.explain(photo).maps, atol=1e-5)
