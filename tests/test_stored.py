"""Models and runs that earlier releases wrote still open, whole.

`stored/format-1` is one model. `stored/format-2.tar.xz` holds a run of each recipe and each
family of methods, two unfinished runs, a few-shot network, and their photos and backbone. All are
tiny, with random backbones, and the largest matrices are pruned so that they compress. The JSON
beside a model is what its release made of the same pictures.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import hrn
from hrn.graphs.fewshot.learner import load_learner
from hrn.models.model_file import FORMAT

STORED = Path(__file__).parent / "stored"
PICTURES = np.random.default_rng(0).integers(256, size=(3, 4, 4, 3), dtype=np.uint8)
NEW_LEAF = "Flyer > Spotted flyer > New"
FROZEN = ["hrn", "flat", "hmcn", "c-hmcnn", "hmc-lmlp", "chang", "hrn-level-ce"]
FROZEN += ["cnn2transformer", "cnn2gnn"]
RUNS = [*(f"frozen-{name}" for name in FROZEN), "finetune-hrn", "paper-hrn", "paper-chang"]


@pytest.fixture(autouse=True)
def format_2(isolated, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    shutil.unpack_archive(STORED / "format-2.tar.xz", filter="data")
    for split in Path().glob("*/split.csv"):  # its release wrote absolute paths
        split.write_text(
            split.read_text("utf-8").replace("\nphotos/", f"\n{Path.cwd()}/photos/"), "utf-8"
        )


def expected(run):
    stored = json.loads(Path(run, "expected.json").read_bytes())
    return stored | {"probabilities": pd.DataFrame(**stored["probabilities"])}


def test_every_earlier_format_is_stored():
    stored = {path.name.split(".")[0] for path in STORED.glob("format-*")}
    assert stored >= {f"format-{number}" for number in range(1, FORMAT.version)}


def test_format_1_gives_the_same_probabilities_and_can_grow():
    folder = STORED / "format-1"
    wanted = pd.DataFrame(json.loads((folder / "probabilities.json").read_bytes()))
    found = hrn.load(folder, "cpu").probabilities(PICTURES)
    assert list(found) == list(wanted)
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    hrn.extend(PICTURES, leaf=NEW_LEAF, model=folder, out="new", device="cpu")
    assert len(hrn.load("new", "cpu").tree.leaves) == 13
    assert load_learner(folder).encoder.centre.any()


@pytest.mark.parametrize("run", RUNS)
def test_format_2_answers_explains_and_extends(run):
    wanted, classifier = expected(run), hrn.load(run, "cpu")
    photos = list(wanted["probabilities"].index)
    found = classifier.probabilities(photos)
    pd.testing.assert_frame_equal(found, wanted["probabilities"], check_dtype=False, atol=2e-3)
    for accuracy, labels in wanted["answers"].items():
        assert classifier.predict(photos, float(accuracy))["label"].tolist() == labels
    maps = classifier.explain(photos[0]).maps
    np.testing.assert_allclose(maps[:, ::4, ::4], wanted["maps"], atol=0.02)
    scored, stored = classifier.evaluate()["levels"], classifier.metrics["levels"]
    assert [level["oa"] for level in scored] == pytest.approx([level["oa"] for level in stored])

    hrn.extend(PICTURES, leaf=NEW_LEAF, model=run, out="new", device="cpu")
    assert hrn.load("new", "cpu").probabilities(PICTURES)[NEW_LEAF].notna().all()
    assert Path("new/anchors.zip").exists() == ("cnn2" in run)


@pytest.mark.parametrize(
    "run",
    [
        "finetune-hrn",
        *(
            pytest.param(run, marks=pytest.mark.slow)
            for run in ("frozen-cnn2gnn", "frozen-c-hmcnn", "paper-chang")
        ),
    ],
)
def test_format_2_exports(run):
    classifier, picture = hrn.load(run, "cpu"), np.full((32, 32, 3), (200, 90, 30), np.uint8)
    session = onnxruntime.InferenceSession(classifier.export("model.onnx"))
    pixels = picture.transpose(2, 0, 1)[None].astype(np.float32)
    (found,) = session.run(["probabilities"], {"pixels": pixels})
    np.testing.assert_allclose(found, classifier.probabilities(picture), atol=1e-3)


@pytest.mark.parametrize("recipe", ["frozen", "finetune"])
def test_an_unfinished_run_of_format_2_resumes(recipe):
    classifier = hrn.train(resume=True, out=f"unfinished-{recipe}")
    assert classifier.run.is_finished and classifier.metrics["photos"] == 24


def test_a_few_shot_network_of_format_2_still_teaches():
    grown = hrn.extend(PICTURES, leaf=NEW_LEAF, model="frozen-hrn", method="fewshot-gnn")
    assert len(grown.tree.leaves) == 13
