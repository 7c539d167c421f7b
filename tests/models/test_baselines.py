"""The baselines against their definitions, written out a photo and a node at a time."""

import numpy as np
import pytest
import torch

import hrn
from hrn.models.methods import method_named
from hrn.models.prototypes import leaf_prototypes
from hrn.models.pseudo_labels import PseudoLabels
from hrn.taxonomy import ROOT, Taxonomy
from hrn.training.setup import resolve

BASELINES = ["hmc-lmlp", "hmcn", "chang", "c-hmcnn"]
TREE = Taxonomy("ofs", [(o, f, s) for o in "ab" for f in "cd" for s in "ef"])


def build(name, tree=TREE, width=8, **settings):
    config, _ = resolve(method=name, device="cpu", **{"recipe": "paper"} | settings)
    return method_named(name)(tree, width, config)


def batch(tree, columns):
    """Random outputs, for a photo labelled with each node and one with none."""
    labels = torch.tensor([*range(len(tree)), ROOT])
    generator = torch.Generator().manual_seed(0)
    outputs = 2 * torch.randn(len(labels), columns, dtype=torch.float64, generator=generator)
    return outputs.requires_grad_(), labels


def subtree(tree, node):
    return [other for other in range(len(tree)) if node in tree.ancestors[other]]


def slow_per_node(tree, logits, labels, policy, coherent=False):
    losses = []
    for q, label in zip(logits.sigmoid(), labels.tolist(), strict=True):
        if label == ROOT:
            continue
        true = set(tree.ancestors[label]) - {ROOT}
        masked = set(subtree(tree, label)) - true if policy == "masked" else set()
        loss = 0
        for node in set(range(len(tree))) - masked:
            pooled = subtree(tree, node) if coherent else [node]
            if node in true:
                loss -= max(q[other] for other in pooled if other in true | masked).log()
            else:
                loss -= (1 - max(q[other] for other in pooled)).log()
        losses.append(loss)
    return sum(losses) / len(losses)


def slow_per_level(tree, logits, labels):
    total = 0
    for level, nodes in enumerate(tree.slices):
        terms = [
            row[nodes].logsumexp(0) - row[tree.ancestors[label, level]]
            for row, label in zip(logits, labels.tolist(), strict=True)
            if tree.ancestors[label, level] != ROOT
        ]
        total += sum(terms) / len(terms)
    return total


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("policy", ["masked", "negative"])
@pytest.mark.parametrize("name", [*BASELINES, "hrn-node-bce", "hrn-level-ce"])
def test_loss_and_gradients_follow_the_definition(name, policy, seed, random_tree):
    tree = random_tree(seed)
    outputs, labels = batch(tree, len(tree) * (2 if name == "hmcn" else 1))
    if name in ("chang", "hrn-level-ce"):
        slow = slow_per_level(tree, outputs, labels)
    else:
        heads = outputs.split(len(tree), dim=1)
        slow = sum(slow_per_node(tree, head, labels, policy, name == "c-hmcnn") for head in heads)
    fast = build(name, tree, coarse_policy=policy).loss(outputs, labels)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(*(torch.autograd.grad(loss, outputs) for loss in (fast, slow)))


@pytest.mark.parametrize(
    ("recipe", "penalised"), [("frozen", False), ("finetune", False), ("paper", True)]
)
def test_only_the_paper_recipe_penalises_the_leaves_under_a_coarse_label(recipe, penalised):
    logits, family = torch.zeros(1, len(TREE), requires_grad=True), TREE.find("a > c")
    build("hmc-lmlp", recipe=recipe).loss(logits, torch.tensor([family])).backward()
    assert bool(logits.grad[0, TREE.find("a > c > e")] > 0) == penalised
    assert logits.grad[0, TREE.find("a > d > e")] > 0


def test_scores_are_those_of_the_papers():
    outputs, _ = batch(TREE, 2 * len(TREE))
    local, overall = outputs.split(len(TREE), dim=1)
    maxima = [local.sigmoid()[:, subtree(TREE, node)].amax(dim=1) for node in range(len(TREE))]
    softmaxes = [local[:, nodes].softmax(dim=1) for nodes in TREE.slices]
    torch.testing.assert_close(build("hmc-lmlp").scores(local), local.sigmoid())
    torch.testing.assert_close(build("c-hmcnn").scores(local), torch.stack(maxima, dim=1))
    torch.testing.assert_close(build("chang").scores(local), torch.cat(softmaxes, dim=1))
    blend = 0.5 * local.sigmoid() + 0.5 * overall.sigmoid()
    torch.testing.assert_close(build("hmcn").scores(outputs), blend)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("hmc-lmlp", [(8, 512), (10, 512), (12, 512), (512, 2), (512, 4), (512, 8)]),
        ("chang", [(8, 600), (600, 2), (400, 4), (200, 8)]),
        ("c-hmcnn", [(8, 1000), (1000, 1000), (1000, 14)]),
        (
            "hmcn",
            [(8, 384), *[(392, 384)] * 2, *[(384, 384)] * 3, *[(384, n) for n in (2, 4, 8, 14)]],
        ),
    ],
)
def test_layers_have_the_papers_sizes(name, shapes):
    layers = [layer for layer in build(name).modules() if isinstance(layer, torch.nn.Linear)]
    assert [(layer.in_features, layer.out_features) for layer in layers] == shapes


def test_no_level_of_hmc_lmlp_trains_the_one_above():
    head = build("hmc-lmlp")
    head(torch.randn(4, 8))[:, TREE.slices[1]].sum().backward()
    reached = [bool(layer[0].weight.grad.any()) for layer in head.layers]
    assert reached == [False, True, False]


def test_changs_coarse_level_reads_finer_parts_without_training_them():
    head = build("chang")
    head(torch.randn(4, 8))[:, TREE.slices[0]].square().sum().backward()
    assert [bool(part.any()) for part in head.hidden[1].weight.grad.chunk(3)] == [
        True,
        False,
        False,
    ]
    assert all(part.any() for part in head.heads[0].weight.grad.chunk(3, dim=1))


@pytest.mark.parametrize("name", BASELINES)
def test_a_light_head_starts_at_the_nearest_prototype_as_hrn_does(name, blobs):
    features, leaves = blobs(TREE, 10, spread=3)
    features = features / features.abs().max()  # above the knee, where the layers pass them on
    head = build(name, width=32, recipe="frozen").eval()
    with torch.no_grad():
        head.prepare(features.__getitem__, PseudoLabels.as_given(leaves))
        picked = head.scores(head(features))[:, TREE.leaves].argmax(dim=1)
    prototypes = leaf_prototypes(head.index, features.__getitem__, leaves)
    assert picked.tolist() == (features @ prototypes.T).argmax(dim=1).tolist()


@pytest.mark.parametrize("recipe", ["finetune", "paper"])
@pytest.mark.parametrize("name", BASELINES)
def test_trains_with_the_backbone(name, recipe, quick):
    settings = quick | {"recipe": recipe, "image_size": 32, "batch_size": 32}
    classifier = hrn.train(**settings, method=name, relabel=0.5, epochs=1, out="run")
    photo = quick["data"].parent / "photos" / "0002.jpg"
    again = hrn.load("run", "cpu")
    np.testing.assert_allclose(
        again.probabilities(photo), classifier.probabilities(photo), atol=1e-5
    )
    assert np.isfinite(again.explain(photo).maps).all()


@pytest.mark.parametrize("recipe", ["frozen", "paper"])
@pytest.mark.parametrize("name", [*BASELINES, "hrn-node-bce", "hrn-level-ce"])
def test_a_step_reads_no_value_and_so_can_be_captured(name, recipe):
    head = build(name, recipe=recipe).to("meta")
    outputs = head(torch.empty(4, head.width, device="meta"))
    loss = head.loss(outputs, torch.empty(4, dtype=torch.int64, device="meta"))
    assert loss.shape == () and head.evidence(outputs).shape == (4, len(TREE))
