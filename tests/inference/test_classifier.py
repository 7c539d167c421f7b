import shutil
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hrn


@pytest.fixture
def photo(creatures):
    return creatures.parent / "photos" / "0002.jpg"


def test_paths_images_arrays_and_tables_give_one_answer(trained, photo):
    picture = Image.open(photo)
    table = trained.predict([photo, picture, np.asarray(picture)])
    assert list(table) == [
        *("image", "label", "level", "confidence", "order", "order_p", "family", "family_p"),
        *("species", "species_p", "error", "runner_up", "runner_up_p"),
    ]
    assert len(table.drop(columns="image").round(4).drop_duplicates()) == 1
    assert trained.predict(pd.DataFrame({"image": [photo]}))["species"][0] == table["species"][0]


def test_a_table_stands_for_the_photos_that_it_lists(trained, creatures, photo):
    from_file = trained.predict([creatures])
    assert list(from_file["image"]) == list(pd.read_csv(creatures)["image"])
    assert (from_file["error"] == "").all()
    frame = pd.DataFrame({"was": "old.jpg", "Photo": [Image.open(photo).copy(), None]}, [7, 3])
    answers = trained.predict(frame)
    assert answers.loc[7, "species"] == trained.predict(photo)["species"][0]
    assert "No photo is named" in answers.loc[3, "error"]


def test_every_path_may_start_at_the_home_folder(quick, photo, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    classifier = hrn.train(**quick, method="flat", out="~/run")
    shutil.copy(photo, home / "a.jpg")
    classifier.predict("~/a.jpg", out="~/a.csv")
    hrn.load("~/run", "cpu").explain("~/a.jpg", out="~/a.png")
    assert sorted(path.name for path in home.glob("[!.]*")) == ["a.csv", "a.jpg", "a.png", "run"]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "pdf"])
def test_a_figure_replaces_an_earlier_one_but_never_a_photo(suffix, trained, photo):
    explanation = trained.explain(photo, out=f"maps.{suffix}")
    explanation.save(f"maps.{suffix}")
    Image.open(photo).save(mine := Path(f"mine.{suffix}"))
    before = mine.read_bytes()
    with pytest.raises(hrn.HrnError, match="no figure that hrn drew"):
        explanation.save(mine)
    assert mine.read_bytes() == before


def test_the_answer_is_a_node_of_the_predicted_path(trained, creatures):
    table = trained.predict(creatures.parent / "photos", accuracy=0.8)
    answered = table[table["label"] != ""]
    assert len(answered) and table.loc[table["label"] == "", "confidence"].isna().all()
    for _, row in answered.iterrows():
        assert (row["label"], row["confidence"]) == (row[row["level"]], row[row["level"] + "_p"])
        assert trained.tree.index(row[["order", "family", "species"]].tolist()) is not None


def test_an_unreadable_photo_fills_error_and_the_rest_go_on(trained, photo):
    Path("cut.jpg").write_bytes(photo.read_bytes()[:900])
    table = trained.predict(["missing.jpg", photo, "cut.jpg"])
    assert (
        (table["error"] != "").tolist() == table["order_p"].isna().tolist() == [True, False, True]
    )
    assert table["species"][1] == trained.predict(photo)["species"][0]


def test_streaming_does_not_wait_for_the_last_photo(trained, photo):
    assert len(list(islice(trained.stream(repeat(photo)), 2))) == 2


def test_too_few_labels_are_said_to_be(trained, photo, caplog):
    trained.predict(photo, accuracy=0.999)
    assert "too few to promise" in caplog.text


def test_answers_never_replace_a_label_table(trained, creatures, photo):
    shutil.copy(creatures, "labels.csv")
    with pytest.raises(hrn.HrnError, match="not as hrn left it"):
        trained.predict(photo, out="labels.csv")
    for count in (1, 2):
        trained.predict([photo] * count, out="answers.csv")
        assert len(pd.read_csv("answers.csv")) == count


def test_evaluate_matches_names_and_counts_unknown_leaves(trained, creatures):
    table = pd.read_csv(creatures).query("split == 'test'").drop(columns="split")[::-1]
    table["image"] = [creatures.parent / image for image in table["image"]]
    table["species"] = table["species"].str.upper().replace("AMBER STRIPED FLYER", "New flyer")
    figures = trained.evaluate(table)
    assert figures["unknown"] == 4
    assert [level["count"] for level in figures["levels"]] == [48, 48, 44]
    assert figures["levels"][1]["oa"] == trained.metrics["levels"][1]["oa"]


def test_evaluate_never_scores_a_photo_that_was_learned(trained, creatures):
    table = pd.read_csv(creatures).drop(columns="split")
    table["image"] = [creatures.parent / image for image in table["image"]]
    assert trained.evaluate(table)["photos"] == 48
    assert trained.evaluate(table.assign(image=table["image"].map(Image.open)))["photos"] == 48


def test_a_photo_that_was_learned_as_an_image_is_not_scored_as_a_file(quick, creatures):
    table = pd.read_csv(creatures)
    table["image"] = [creatures.parent / image for image in table["image"]]
    in_memory = table.assign(image=table["image"].map(Image.open))
    classifier = hrn.train(**quick | {"data": in_memory}, method="flat")
    assert classifier.evaluate(table.drop(columns="split"))["photos"] == 48


def test_the_model_file_alone_predicts_and_holds_no_paths(trained, photo, tmp_path_factory):
    shutil.copy(trained.run.model, "birds.safetensors")
    pd.testing.assert_frame_equal(
        hrn.load("birds.safetensors", "cpu").predict(photo), trained.predict(photo)
    )
    assert str(tmp_path_factory.getbasetemp()).encode() not in trained.run.model.read_bytes()


def test_a_model_file_without_its_checksum_is_refused(trained):
    with safe_open(trained.run.model, "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "checksum"}
    save_file(load_file(trained.run.model), "model.safetensors", metadata)
    with pytest.raises(hrn.HrnError, match="damaged"):
        hrn.load(".")


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-99], lambda b: b[:-4000] + b"x" * 4000, lambda b: b"hi"]
)
def test_a_damaged_model_file_is_refused(damage, trained):
    Path("model.safetensors").write_bytes(damage(trained.run.model.read_bytes()))
    with pytest.raises(hrn.HrnError, match="damaged"):
        hrn.load(".")


def test_a_newer_format_is_refused_by_name(trained):
    with safe_open(trained.run.model, "pt") as file:
        metadata = file.metadata() | {"format_version": "99"}
    save_file(load_file(trained.run.model), "model.safetensors", metadata)
    with pytest.raises(hrn.HrnError, match="format version 99"):
        hrn.load(".")


def test_explain_sees_a_rotated_photo_upright(trained, photo):
    wide = Image.open(photo).resize((96, 48))
    exif = Image.Exif()
    exif[0x0112] = 6
    wide.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    turned, upright = trained.explain("turned.png"), trained.explain(wide)
    np.testing.assert_allclose(turned.maps, upright.maps, atol=1e-5)
    assert turned.figure.size == upright.figure.size


def test_explain_agrees_with_predict_and_maps_any_node(trained, photo):
    row, table = trained.predict(photo).iloc[0], trained.explain(photo).table
    assert list(table["node"]) == [row[level] for level in trained.tree.levels]
    assert table["probability"].iloc[-1] == pytest.approx(row["species_p"], abs=1e-4)
    other = trained.explain(photo, node="spotted_flyer").table
    assert list(other["path"]) == ["Flyer", "Flyer > Spotted flyer"]
    with pytest.raises(hrn.HrnError, match="no figure that hrn drew"):
        trained.explain(photo, out=photo)
