"""Adding a leaf to a model of any method and recipe."""

import pytest
import torch
from torch.nn import functional as F

from hrn.config import Config
from hrn.encoders.pretrained import pretrained_encoder
from hrn.fitting.head import HeadFitter
from hrn.fitting.loop import FeatureSource, train_epochs
from hrn.labelling.extend import graft as grafting
from hrn.labelling.extend.graft import NewLeaf, graft, renumbering, replay
from hrn.labelling.extend.prototypes import own_prototype
from hrn.models.calibration import Calibration
from hrn.models.head import new_head
from hrn.models.method import METHODS
from hrn.models.model import Exemplars, Model
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, Taxonomy
from hrn.training.setup import resolve

OLD = Taxonomy("ofs", [(o, f, s) for o in "bc" for f in "de" for s in "fg"])
NEW = [("b", "d", "a"), ("a", "x", "y")]
"""Both sort first, so every old node moves."""
WHOLE = Taxonomy("ofs", [*OLD.paths, *NEW])


def photos(blobs, width, seed):
    features, leaves = blobs(WHOLE, 10, seed)
    return features @ torch.randn(32, width, generator=torch.Generator().manual_seed(0)), leaves


def old_model(blobs, backbone, **settings):
    """A model of `OLD`, whose head is fitted on made-up features."""
    config, device = resolve(backbone=backbone, image_size=64, device="cpu", **settings)
    torch.manual_seed(0)
    encoder, head = new_head(OLD, pretrained_encoder(config, device), config)
    features, leaves = photos(blobs, encoder.width, seed=0)
    known = torch.isin(leaves, moved := renumbering(OLD, WHOLE))
    features, leaves = features[known], torch.searchsorted(moved, leaves[known])
    if config.spatial:
        lesson = FeatureSource(features, device), torch.arange(80), PseudoLabels.as_given(leaves)
        train_epochs(head, *lesson, Config(steps=20, learning_rate=3e-3))
    else:
        head_config = config.for_head(head.method.defaults)
        fitter = HeadFitter(OLD, features, leaves, True, head_config, device)
        head = fitter.fit().head
    means = F.normalize(head.neck(features), dim=1).view(8, 10, -1).mean(dim=1)
    exemplars = Exemplars(features[::2].half(), leaves[::2])
    return Model(OLD, config, encoder, head, Calibration(3, F.normalize(means, dim=1)), exemplars)


def grown(model, blobs):
    features, leaves = photos(blobs, model.encoder.width, seed=0)
    for path in NEW:
        shots = features[leaves == WHOLE.index(path)][:5]
        model = graft(model, [NewLeaf(path, own_prototype(model, shots), shots)])
    return model


def accuracy(model, blobs):
    features, leaves = photos(blobs, model.encoder.width, seed=1)
    best = model.probabilities(features)[:, WHOLE.leaves].argmax(dim=1)
    return (WHOLE.leaves[best] == leaves.numpy()).mean()


@pytest.mark.parametrize("name", sorted(METHODS))
def test_every_method_learns_the_new_leaves_and_keeps_the_old(name, blobs, tiny_resnet):
    model = grown(old_model(blobs, tiny_resnet, method=name, recipe="frozen"), blobs)
    assert model.tree == WHOLE
    assert accuracy(model, blobs) > 0.9


@pytest.mark.parametrize(
    ("name", "recipe"), [("hrn", "finetune"), ("hrn", "paper"), ("flat", "paper")]
)
def test_other_recipes_keep_their_features(name, recipe, blobs, tiny_resnet, monkeypatch):
    if name == "hrn":  # whose blocks are slow at the paper's sizes
        monkeypatch.setattr(grafting, "_STEPS_WITHOUT_NECK", 15)
    before = old_model(blobs, tiny_resnet, method=name, recipe=recipe)
    weights = {key: value.clone() for key, value in before.state_dict().items()}
    after, pixels = grown(before, blobs), 255 * torch.rand(2, 3, 64, 64)
    assert torch.equal(
        after.encoder.backbones[0].embed(pixels), before.encoder.backbones[0].embed(pixels)
    )
    assert all(torch.equal(value, before.state_dict()[key]) for key, value in weights.items())
    assert accuracy(after, blobs) > 0.9


@pytest.mark.parametrize("recipe", ["frozen", "paper"])
def test_hrns_outputs_for_the_old_nodes_do_not_change(recipe, blobs, tiny_resnet, monkeypatch):
    monkeypatch.setattr(grafting, "_STEPS_WITHOUT_NECK", 1)
    before = old_model(blobs, tiny_resnet, recipe=recipe)
    features, _ = photos(blobs, before.encoder.width, seed=1)
    old, new = (model.head(features) for model in (before, grown(before, blobs)))
    torch.testing.assert_close(new[:, renumbering(OLD, WHOLE)], old[:, : len(OLD)])


def test_the_model_stays_as_sure_of_itself_as_it_was(blobs, tiny_resnet):
    before = old_model(blobs, tiny_resnet, recipe="frozen")
    before.calibration.inverse_temperature.fill_(0.2)
    before.calibration.unlisted.fill_(0.5)
    features, leaves = photos(blobs, before.encoder.width, seed=1)
    features = features[leaves > WHOLE.index(("b", "e", "g"))]
    old, new = (
        model.probabilities(features)[:, model.tree.leaves].amax(dim=1).mean().item()
        for model in (before, grown(before, blobs))
    )
    assert 0.2 < old < 0.8
    assert new == pytest.approx(old, abs=0.1)


def test_replayed_points_centre_on_the_prototypes_even_without_exemplars():
    prototypes = F.normalize(torch.randn(8, 16), dim=1)
    prototypes[7] = 0
    columns = torch.tensor([0, 0, 0, 1, 2, 2, 3, 4, 5])
    leaves = torch.from_numpy(OLD.leaves)
    exemplars = 5 * prototypes[columns] + torch.randn(9, 16)
    points, targets = replay(OLD, prototypes, exemplars, leaves[columns], shown=4)
    torch.testing.assert_close(points[:9], exemplars)
    assert torch.equal(targets.given[:4], leaves[columns[:4]])
    assert (targets.given[4:] == ROOT).all()
    sums = torch.stack([points[targets.likeliest == leaf].sum(dim=0) for leaf in leaves])
    torch.testing.assert_close(F.normalize(sums, dim=1), prototypes)
