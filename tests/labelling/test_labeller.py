"""What the labeller asks, proposes, measures and doubts, on features with a known truth."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import hrn
from hrn import HrnError, Taxonomy
from hrn.labelling.journal import ConflictError
from hrn.labelling.labeller import Verdict
from hrn.labelling.learner import classify

TREE = Taxonomy(["family", "species"], [(f, f"{f}{n}") for f, n in product("ABCD", range(3))])


def text_tower(blobs, names):
    """An encoder and its text tower. `names` gives the leaf that a name describes to it."""
    centres = dict(zip(map(TREE.name, TREE.leaves), blobs(TREE, 1, spread=0)[0], strict=True))

    def nodes(tree, nodes, device):
        meant = [centres.get(names(tree.name(node)), torch.zeros(32)) for node in nodes]
        return 0.2 * F.normalize(torch.stack(meant))

    encoder = SimpleNamespace(backbones=[SimpleNamespace(width=32, device="cpu")])
    return encoder, SimpleNamespace(photos=F.normalize, nodes=nodes)


@pytest.fixture
def job(blobs):
    """Starts a job on clusters of features. `given` turns the truth into the input's labels."""

    def start(
        per_leaf=40, spread=0.5, given=None, taxonomy=TREE, out="labels.csv", names=None, **columns
    ):
        features, leaves = blobs(TREE, per_leaf, spread=spread)
        truth = pd.Series({f"{row}.jpg": TREE.full_name(leaf) for row, leaf in enumerate(leaves)})
        if given:
            columns["label"] = given(truth).to_numpy()
        labeller = hrn.labeller(pd.DataFrame({"image": truth.index, **columns}), taxonomy, out)
        labeller.add_features(np.arange(len(truth)), features.numpy())
        if names:
            labeller.encoder, labeller.tower = text_tower(blobs, names)

        def answer(count):
            asked = labeller.ask(count)["image"]
            labeller.tell(truth[asked].to_dict())
            return asked

        def table():
            return pd.read_csv(out, keep_default_na=False, index_col="image")

        return SimpleNamespace(labeller=labeller, truth=truth, answer=answer, table=table)

    return start


@pytest.mark.parametrize("taxonomy", [TREE, None])
def test_the_first_questions_reach_every_cluster(job, taxonomy):
    work = job(taxonomy=taxonomy)
    assert work.truth[work.answer(14)].nunique() == 12  # at random, about 8.5 of them
    assert share_right(work) > 0.95


def share_right(work):
    work.labeller.update()
    work.labeller.save()
    table = work.table().query("source not in ['person', 'given']")
    return (table["proposed"] == work.truth[table.index]).mean()


def test_names_give_proposals_before_any_label(job):
    assert share_right(job(names=str)) > 0.95
    assert share_right(job(out="nameless.csv")) == 0


def test_names_still_count_after_one_kind_is_confirmed_in_bulk(job):
    work = job(names=str, given=lambda truth: truth.where(truth == "A > A0", ""))
    assert share_right(work) > 0.95


@pytest.mark.parametrize(
    "names", [lambda name: "", lambda name: f"{chr(65 + ord(name[0]) % 4)}{name[1]}"]
)
def test_names_that_say_nothing_or_mislead_yield_to_labels(job, names):
    work = job(names=names)
    for _ in range(3):
        work.answer(10)
    assert share_right(work) > 0.95


def test_a_cluster_without_a_label_is_asked_first_and_gets_no_proposal(job):
    def few(truth):
        return truth.where((np.arange(len(truth)) % 8 == 0) & (truth != "D > D2"), "")

    work = job(given=few, spread=0.4)
    first = work.labeller.ask(1).iloc[0]
    assert work.truth[first["image"]] == "D > D2"
    views = work.labeller.update()
    new = (work.truth == "D > D2").to_numpy()
    assert views.confidence[new].mean() < 0.5 < views.confidence[~new & views.is_open].mean()
    assert views.members["unknown"][new].mean() > 10 * views.members["unknown"][~new].mean()


def test_coarse_labels_are_deepened_and_bound_the_proposals(job):
    work = job(given=lambda truth: truth.where(truth.str[0] != "A", "A"), spread=1.2)
    assert set(work.truth[work.answer(6)]) == {"A > A0", "A > A1", "A > A2"}
    work.answer(6)
    proposed = work.table().query("family == 'A' and species == ''")["proposed"]
    assert set(proposed) - {""} == {"A > A0", "A > A1", "A > A2"}


def test_every_photo_is_asked_once_and_then_none(job):
    work = job(per_leaf=12)
    asked = pd.concat([work.answer(50) for _ in range(3)])
    assert sorted(asked) == sorted(work.truth.index)
    assert work.labeller.ask().empty


def test_the_accuracy_is_that_of_unseen_photos(job, blobs):
    work = job(per_leaf=150, spread=2.3)
    work.answer(50)
    assert work.labeller.accuracy() is None
    for _ in range(4):
        work.answer(100)
    accuracy, views = work.labeller.accuracy(), work.labeller.update()
    unseen, leaves = blobs(TREE, 100, seed=1, spread=2.3)
    guesses = classify(views.predictions, unseen.numpy())
    right = [
        views.state.tree.paths[g] == TREE.paths[n] for g, n in zip(guesses, leaves, strict=True)
    ]
    assert accuracy.checks == 45 and accuracy.labels == 405
    assert accuracy.low < np.mean(right) < accuracy.high < 1


def test_spot_checks_teach_nothing(job):
    """Were they learned from, a class that only they name would be proposed."""
    work = job()
    checks = work.truth.index[work.labeller.checks.rows]
    work.labeller.tell({"0.jpg": "A0", "479.jpg": "D2"} | dict.fromkeys(checks, "B1"))
    assert work.labeller.accuracy().value == 0
    assert "B > B1" not in set(work.table()["proposed"])
    assert set(work.table().query("split == 'test'").index) == set(checks)


def test_spot_checks_that_were_picked_out_of_turn_do_not_count(job):
    work = job()
    work.labeller.tell(work.truth.iloc[work.labeller.checks.rows[1:]].to_dict())
    assert work.labeller.accuracy() is None


def test_a_spot_check_keeps_its_whole_observation_apart(job):
    work = job(given=lambda truth: truth, observation=np.arange(480) // 2)
    work.labeller.save()
    sides = work.table().groupby("observation")["split"]
    assert (sides.nunique() == 1).all()
    assert (sides.first() == "test").sum() == work.labeller.accuracy().checks


def test_it_says_when_labels_have_stopped_helping(job):
    easy, hard = job(per_leaf=60), job(per_leaf=60, spread=2.5, out="hard.csv")
    assert not easy.labeller.has_plateaued()
    for work, _ in product((easy, hard), range(4)):
        work.answer(30)
    assert easy.labeller.has_plateaued() and not hard.labeller.has_plateaued()


def test_wrong_labels_are_ranked_first_until_they_are_confirmed(job):
    wrong = {"3.jpg": "A > A1", "200.jpg": "D > D0", "300.jpg": "A"}
    work = job(given=lambda truth: pd.Series(truth.to_dict() | wrong))
    suspects = work.labeller.suspects().set_index("image")
    assert suspects["label"].to_dict() == wrong
    assert (suspects["looks_like"] == work.truth[suspects.index]).all()
    work.labeller.tell({"3.jpg": "A1", "200.jpg": work.truth["200.jpg"]})
    assert list(work.labeller.suspects()["image"]) == ["300.jpg"]


def test_a_rejected_proposal_gives_way_to_the_next(job):
    work = job(given=lambda truth: truth.where(np.arange(len(truth)) > 0, ""))
    first, second = work.labeller.update().ranked[0][0, :2]
    work.labeller.answer([Verdict(0, "reject", work.labeller.views().state.tree.paths[first])])
    assert work.labeller.update().ranked[0][0, 0] == second


def test_answers_come_as_people_type_them(job):
    work = job(per_leaf=2)
    typed = ["a0", " B>b1 ", ("C", "C2"), "D", "Not sure", "not a subject", None]
    work.labeller.tell({f"{row}.jpg": answer for row, answer in enumerate(typed)})
    assert work.table().iloc[:6, :3].to_numpy().tolist() == [
        ["A", "A0", "person"],
        ["B", "B1", "person"],
        ["C", "C2", "person"],
        ["D", "", "person"],
        ["", "", "not sure"],
        ["", "", "not a subject"],
    ]
    assert not {"4.jpg", "5.jpg"} & set(work.labeller.ask(24)["image"])


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"0.jpg": "A0", "1.jpg": "A7"}, "Unknown node 'A7'"),
        ({"0.jpg": "A0", "1.jpg": ("A", "A7")}, "not in the tree"),
        ({"0.jpg": "A0", "other.jpg": "A0"}, "not among the photos"),
    ],
)
def test_one_bad_answer_stops_all(job, answers, message):
    work = job(per_leaf=2)
    with pytest.raises(HrnError, match=message):
        work.labeller.tell(answers)
    assert work.labeller.journal.refresh().version == 0


def test_a_new_name_goes_under_the_node_that_is_named_before_it(job):
    work = job(per_leaf=2)
    work.labeller.tell({"0.jpg": "A1 > young"}, new=True)
    assert work.table().iloc[0, :3].tolist() == ["A", "A1", "young"]


def test_undo_and_redo(job):
    work = job(per_leaf=2)
    work.labeller.tell({"0.jpg": "A0"})
    work.labeller.tell({"0.jpg": "E > E0"}, new=True)
    work.labeller.undo()
    assert work.table().loc["0.jpg", "species"] == "A0"
    assert work.labeller.views().state.tree.index(["E"]) is None
    work.labeller.redo()
    assert work.table().loc["0.jpg", "species"] == "E0"
    with pytest.raises(HrnError, match="nothing to redo"):
        work.labeller.redo()


@pytest.mark.parametrize(
    ("node", "to", "labels"),
    [
        (("A",), ("Z",), ["Z > A0", "Z > A1", "B > B0"]),
        (("A", "A0"), ("A", "a0"), ["A > a0", "A > A1", "B > B0"]),
        (("A", "A0"), ("B", "A0"), ["B > A0", "A > A1", "B > B0"]),
        (("A", "A0"), ("b", "b0"), ["B > B0", "A > A1", "B > B0"]),
        (("A", "A0"), None, ["A", "A > A1", "B > B0"]),
        (("A",), None, ["", "", "B > B0"]),
    ],
)
def test_photos_follow_an_edit_of_the_tree_and_its_undoing(job, node, to, labels):
    labeller = job(per_leaf=2).labeller
    labeller.tell({"0.jpg": "A0", "1.jpg": "A1", "2.jpg": "B0"})
    before = labeller.views().state
    change = labeller.edit_tree(node, to)
    state = labeller.views().state
    assert list(map(state.tree.full_name, state.labels[:3])) == labels
    assert node not in state.tree.paths
    labeller.revert(change)
    state = labeller.views().state
    assert state.answers == before.answers and state.tree == before.tree


def test_a_node_cannot_be_moved_into_itself(job):
    with pytest.raises(HrnError, match="into itself"):
        job(per_leaf=2).labeller.edit_tree(("A",), ("A", "A0", "A"))


def test_two_labellers_see_each_other_and_overwrite_nothing_unseen(job):
    one, other = job(per_leaf=2), job(per_leaf=2)
    one.labeller.tell({"0.jpg": "A0"})
    with pytest.raises(ConflictError):
        other.labeller.answer([Verdict(0, "label", ("B",), seen=0)])
    other.labeller.tell({"1.jpg": "A1"})
    assert list(one.table()["species"][:2]) == ["A0", "A1"]
    other.labeller.tell({"0.jpg": "A2"})
    with pytest.raises(ConflictError):
        one.labeller.undo()
