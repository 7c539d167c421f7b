import base64
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

import hrn
from hrn.encoders.encoder import Views
from hrn.images.photo import Photo
from hrn.inference import export, exported
from hrn.inference.decisions import thresholds_for
from hrn.inference.exported_file import OPENING, read
from hrn.web.server import Server
from hrn.web.service import service_app

DEPLOY = (Path(__file__).parents[2] / "docs/deploy.md").read_text("utf-8")
PAPER = pytest.param("paper", marks=pytest.mark.slow)


def snippet(language):
    return re.search(rf"^```{language}\n(.*?)^```", DEPLOY, re.M | re.S)[1]


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")


def trained_and_exported(folder, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HRN_CACHE_DIR", str(folder / "cache"))
        classifier = hrn.train(**settings, out=folder / "run")
    return SimpleNamespace(classifier=classifier, file=classifier.export(folder / "birds.onnx"))


@pytest.fixture(scope="module")
def plain(trained, tmp_path_factory):
    file = trained.export(tmp_path_factory.mktemp("plain") / "birds.onnx")
    return SimpleNamespace(classifier=trained, file=file)


@pytest.fixture(scope="module")
def paper(quick, tmp_path_factory):
    settings = quick | {"recipe": "paper", "epochs": 1}
    return trained_and_exported(tmp_path_factory.mktemp("paper"), **settings)


@pytest.fixture(scope="module")
def elaborate(quick, tiny_vit, tiny_resnet, tmp_path_factory):
    # At this size the glance is a resized copy of the first backbone, as it is by default.
    views = {"image_size": 128, "second_look": True, "letterbox": True, "averaging": "turns"}
    settings = quick | views | {"backbone": f"{tiny_vit}+{tiny_resnet}", "method": "flat"}
    return trained_and_exported(tmp_path_factory.mktemp("elaborate"), **settings)


@pytest.fixture
def photos(creatures):
    """Some of the creatures, and one of them in a large frame."""
    some = sorted(creatures.parent.glob("photos/*"))[::15]
    Image.open(some[1]).resize((1300, 900)).save("large.jpg")
    return [*some, Path("large.jpg")]


@pytest.mark.parametrize("kind", ["plain", PAPER, "elaborate"])
def test_an_exported_model_gives_the_same_table(kind, photos, request):
    model = request.getfixturevalue(kind)
    opened, given = hrn.load(model.file), [*photos, "gone.jpg"]
    for options in ({"accuracy": 0.8}, {"only": ["Flyer"]}):
        found, wanted = (one.predict(given, **options) for one in (opened, model.classifier))
        pd.testing.assert_frame_equal(found, wanted, atol=2e-3)
    table = pd.DataFrame({"image": photos[:3], "observation": "a"})
    found, wanted = (one.predict(table, per="observation") for one in (opened, model.classifier))
    pd.testing.assert_frame_equal(found, wanted, atol=2e-3)


def test_the_exported_glance_attends_as_the_models_does(elaborate, photos):
    ours, theirs = (one.encoder.finder for one in (hrn.load(elaborate.file), elaborate.classifier))
    assert theirs.origin is not None
    pictures = [theirs.view(Photo(photo)) for photo in photos[:3]]
    found, wanted = (finder.extract(pictures).attention for finder in (ours, theirs))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_the_file_holds_its_weights_once_and_no_path(elaborate):
    content = elaborate.file.read_bytes()
    block = elaborate.classifier.encoder.backbones[0].model.patch_embed.proj.weight
    assert content.count(block.detach().contiguous().numpy().tobytes()) == 1
    last = elaborate.classifier.encoder.backbones[0].model.blocks[-1].mlp.fc2.weight
    assert content.index(last.detach().T.contiguous().numpy().tobytes()) % 64 == 0
    assert len(content) - content.rfind(OPENING.encode()) < len(content) / 2
    assert str(Path(hrn.__file__).parent).encode() not in content


@pytest.mark.parametrize("kind", ["plain", PAPER])
def test_the_docs_snippet_gives_predicts_answer(kind, photos, request):
    model = request.getfixturevalue(kind)
    shutil.copy(model.file, "birds.onnx")
    wanted = model.classifier.probabilities(photos).to_numpy()
    # These tiny models are too weak to answer at the accuracies that the file lists.
    labels, held_out = model.classifier.predict(photos, 0.5)["label"], model.classifier.held_out
    lenient = repr(thresholds_for(held_out, 0.5)._asdict())
    code = snippet("python").replace('about["thresholds"]["0.95"]', lenient)
    for photo, probabilities, label in zip(photos, wanted, labels, strict=True):
        exec(code.replace("photos/0002.jpg", photo.as_posix()), found := {})
        np.testing.assert_allclose(found["probabilities"][0], probabilities, atol=1e-3)
        assert found["answer"].split(" > ")[-1] == label
    assert kind == "paper" or labels.any()
    assert found["about"]["thresholds"]["0.95"] == thresholds_for(held_out, 0.95)._asdict()


def test_the_graph_alone_joins_the_backbones_and_averages(elaborate, photos):
    classifier, session = elaborate.classifier, onnxruntime.InferenceSession(elaborate.file)
    encoder = replace(classifier.encoder, views=Views(averaging="turns"))
    side = encoder.backbones[0].view.size
    pictures = [np.asarray(Image.open(photo).resize((side, side))) for photo in photos[:3]]
    features = np.stack([encoder.encode(Photo(picture)).features for picture in pictures])
    pixels = np.stack(pictures).transpose(0, 3, 1, 2).astype(np.float32)
    (found,) = session.run(None, {"pixels": pixels})
    np.testing.assert_allclose(found, classifier.classify(features)[0], atol=0.05)


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_the_docs_javascript_gets_predicts_answer(plain, creatures):
    photo = creatures.parent / "photos/0002.jpg"
    with Server(service_app(hrn.load(plain.file))).in_background() as url:
        code = snippet("js").replace("http://127.0.0.1:8000/", url)
        command = ["node", "--input-type=module", "--eval", code]
        row = json.loads(subprocess.check_output(command, cwd=creatures.parent))
    wanted = plain.classifier.predict(photo).iloc[0]
    assert (row["label"], row["level"]) == (wanted["label"], wanted["level"])


def installed_with(names):
    """These distributions, and all that pip installs for them."""
    found, waiting = set(), list(map(canonicalize_name, names))
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or [])
            waiting += [
                canonicalize_name(need.name)
                for need in needs
                if not need.marker or need.marker.evaluate({"extra": ""})
            ]
    return found


def test_the_documented_packages_suffice_without_torch(elaborate, photos):
    listed = re.search(r"pip install (onnxruntime.*?)\npip", DEPLOY, re.S)[1].replace("\\", "")
    kept = installed_with(listed.split()) | {"hrn"}
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if kept.isdisjoint(map(canonicalize_name, owners))
    ]
    assert "torch" in absent
    pd.DataFrame({"image": photos, "observation": "a"}).to_excel("t.xlsx", index=False)
    Path("names.txt").write_text("Flyer\n")
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent!r}))
import hrn, hrn.web.service, pillow_heif
from hrn_cli.main import app
model = ["--model", {str(elaborate.file)!r}]
for command in (
    "predict t.xlsx --per observation --only names.txt --out a.csv",
    "predict large.jpg --format megadetector --out a.json",
    "embed large.jpg --out a.parquet",
):
    app([*command.split(), *model], standalone_mode=False)
hrn.web.service.service_app(hrn.load(model[1]))
app(["train", "--data", "t.xlsx"])
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "This needs torch" in said.splitlines()[-1], said
    assert pd.read_csv("a.csv")["photos"].tolist() == [len(photos)]
    assert len(pd.read_parquet("a.parquet")["embedding"][0]) == elaborate.classifier.encoder.width


def test_a_changed_file_is_refused_and_a_loaded_one_stays(plain, photos):
    content, path = plain.file.read_bytes(), Path("birds.onnx")
    path.write_bytes(content)
    opened = hrn.load(path)
    for at in (100, len(content) // 2, len(content) - 50):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(hrn.HrnError, match="checksum"):
            hrn.load(path)
    path.write_bytes(content[:1000])
    with pytest.raises(hrn.HrnError, match="cut short"):
        hrn.load(path)
    wanted = plain.classifier.probabilities(photos)
    np.testing.assert_allclose(opened.probabilities(photos), wanted, atol=1e-3)


def test_a_stage_cannot_refer_to_another_file(plain):
    shutil.copy(plain.file, "that file")
    content, description = read(plain.file)
    graph = json.loads(description)["backbones"][0]["graph"]
    other = base64.b64decode(graph).replace(exported.THIS_FILE.encode(), b"that file")
    exported._session(graph, content)
    with pytest.raises(Exception, match="that file"):
        exported._session(base64.b64encode(other), content)


def test_what_an_exported_model_cannot_do_is_said(plain, photos, hrn_cli, monkeypatch):
    assert "Give the run" in hrn_cli("explain", photos[0], "--model", plain.file).stderr
    monkeypatch.setattr(exported, "VERSION", 0)
    with pytest.raises(hrn.HrnError, match="Upgrade hrn"):
        hrn.load(plain.file)


def test_weights_too_large_for_one_file_are_refused_before_the_work(trained, monkeypatch):
    monkeypatch.setattr(export, "MOST_BYTES", 1000)
    with pytest.raises(hrn.HrnError, match="smaller --backbone"):
        trained.export("birds.onnx")
    assert not list(Path().iterdir())
