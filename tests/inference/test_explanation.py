import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from hrn.config import Config
from hrn.encoders import second_look
from hrn.encoders.backbone import Backbone, BackboneSpec
from hrn.encoders.encoder import Encoder, Views
from hrn.images.photo import Photo
from hrn.inference.explanation import explain, why_it_stopped
from hrn.models.calibration import Calibration
from hrn.models.head import Head
from hrn.models.model import Exemplars, Model
from hrn.taxonomy import ROOT, Taxonomy

BIRDS = Taxonomy(["family", "species"], [("crows", "raven"), ("crows", "rook"), ("tits", "blue")])
COLOURS = Taxonomy(["colour"], [["a red"], ["b green"]])


class Colours(nn.Module):
    """A network whose map is the picture itself."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward_features(self, pixels):
        return self.gain * pixels

    def forward_head(self, feature_map, pre_logits):
        return feature_map.mean(dim=(2, 3))


def colour_model(views, sizes=(32,), scales=()):
    """It compares the red that its first backbone sees with the green that its last one does."""
    specs = [BackboneSpec("colours", {}, [0] * 3, [1] * 3, size, size, 3, 3) for size in sizes]
    encoder = Encoder([Backbone(Colours(), spec) for spec in specs], views, scales, cached=False)
    head = Head(COLOURS, encoder.width, config := Config(method="flat"))
    weights = torch.eye(encoder.width)[[0, -2]]
    head.method.leaf_head.weight.data = weights
    return Model(COLOURS, config, encoder, head, Calibration(1, weights), Exemplars(None, None))


def wide_photo():
    """Red at a quarter of its width and height, and green at three quarters."""
    pixels = np.zeros((40, 160, 3), np.uint8)
    pixels[4:16, 30:50, 0] = pixels[24:36, 110:130, 1] = 255
    return pixels


def centre(heat):
    return np.argwhere(heat > 0.5).mean(axis=0) / len(heat)


@pytest.mark.parametrize(
    "settings",
    [
        (Views(),),
        (Views(letterbox=True),),
        (Views(averaging="turns"),),
        (Views(letterbox=True), (32, 48), (1, 2)),
    ],
)
def test_a_map_lies_on_its_evidence_under_any_encoder(settings):
    model = colour_model(*settings)
    for node, place in (("a red", 0.25), ("b green", 0.75)):
        (heat,) = explain(model, Photo(wide_photo()), node).maps
        assert heat.max() == pytest.approx(1) and centre(heat) == pytest.approx(place, abs=0.05)


def test_the_second_looks_crop_is_shown_and_mapped_in_place(monkeypatch):
    monkeypatch.setattr(second_look, "WHOLE", np.array([0, 0, 0.5, 1], np.float32))
    photo = wide_photo()
    photo[24:36, 60:70, 1] = 255
    shown = explain(colour_model(Views(second_look=True, glance=32)), Photo(photo))
    assert shown.box == (0, 0, 0.5, 1) and shown.panels[1].title == "the second look"
    assert shown.panels[1].picture.size == (80, 40) and not shown.maps[:, :, 17:].any()
    assert centre(shown.maps[0]) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(
    ("probabilities", "answer", "parts"),
    [
        ([1, 0, 0.97, 0.03, 0], 2, ["The answer is raven, at 0.97."]),
        ([1, 0, 0.6, 0.4, 0], 0, ["stops at crows", "has 0.60, and needs 0.80", "be rook (0.40)"]),
        ([1, 0, 0.5, 0.1, 0], 0, ["no species that the model knows (0.40)"]),
        ([0.1, 0, 0.1, 0, 0], ROOT, ["no answer", "no family that the model knows (0.90)"]),
        ([0.6, 0.4, 0.6, 0, 0.4], ROOT, ["no answer", "also be tits (0.40)"]),
        ([1, 0, 0.799, 0.2, 0], 0, ["has 0.7990, and needs 0.8000"]),
    ],
)
def test_the_reason_tells_a_rival_from_something_unknown(probabilities, answer, parts):
    reason = why_it_stopped(BIRDS, np.array(probabilities), np.array([0, 2]), answer, 0.8, 0.95)
    assert all(part in reason for part in parts)


def test_maps_below_predicts_answer_are_guesses(trained, creatures):
    depths = set()
    for photo in sorted((creatures.parent / "photos").iterdir())[2::24]:
        for accuracy in (0.5, 0.9999):
            shown = trained.explain(photo, accuracy=accuracy)
            label = trained.predict(photo, accuracy)["label"].iloc[0]
            depths.add(depth := len(shown.answer.split(" > ")) * bool(label))
            assert shown.answer.split(" > ")[-1] == label
            assert [panel.guess for panel in shown.panels[1:]] == [at >= depth for at in range(3)]
    assert len(depths) > 1


def test_the_command_explains_the_largest_box(trained, hrn_cli):
    Image.fromarray(wide_photo()).save("frame.jpg")
    found = [[0, 0, 0.2, 0.2], [0.5, 0, 0.5, 1]]
    detections = [{"category": "1", "conf": 0.9, "bbox": box} for box in found]
    content = {"images": [{"file": "frame.jpg", "detections": detections}]}
    Path("boxes.json").write_text(json.dumps(content | {"detection_categories": {"1": "animal"}}))
    shown = trained.explain("frame.jpg", accuracy=0.9999, boxes="boxes.json")
    assert shown.box == (0.5, 0, 0.5, 1)
    flags = "--model", trained.run.folder, "--boxes", "boxes.json", "--accuracy", 0.9999
    printed = hrn_cli("explain", "frame.jpg", *flags).stdout
    assert shown.reason in printed and "only a guess" in printed
