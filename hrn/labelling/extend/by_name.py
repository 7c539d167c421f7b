"""Adding a leaf of which only the name is known."""

from dataclasses import replace

import torch
from torch.nn import functional as F

from hrn.encoders import pretrained
from hrn.encoders.names import TextTower
from hrn.errors import HrnError
from hrn.labelling.extend.graft import NewLeaf, graft
from hrn.models.head import NECK_WIDTH, new_head
from hrn.models.model import Model
from hrn.progress import log
from hrn.taxonomy import NodePath


def graft_name(model: Model, path: NodePath) -> Model:
    """A new model that answers `path` for the photos that its name fits best."""
    if not TextTower.of(model.encoder, model.config.backbone):
        model = _with_siglip(model)
    tower, width = TextTower.of(model.encoder, model.config.backbone), model.encoder.width
    assert tower
    nothing = torch.zeros(model.calibration.prototypes.shape[1])
    grown = graft(model, [NewLeaf(path, nothing, torch.zeros(0, width))])
    tree, calibration = grown.tree, grown.calibration
    new = tree.index(path)
    assert new is not None
    named = [*calibration.named_nodes.tolist(), new]
    rivals = [leaf for leaf in tree.leaves.tolist() if leaf not in named]
    calibration.named_nodes = torch.tensor(named)
    calibration.name_texts = tower.nodes(tree, named + rivals, grown.device)
    calibration.name_projection = tower.projection(width)
    return grown.to_device(grown.device)


def _with_siglip(model: Model) -> Model:
    """`model` with a further backbone, whose features its head does not read."""
    if model.config.spatial or model.encoder.width < NECK_WIDTH:
        raise HrnError(
            "This model cannot read names. Give a few photos of the new leaf, or a table of "
            "--attributes."
        )
    log.info("Adding SigLIP 2, which reads names. The new model will predict more slowly.")
    siglip = pretrained.further_backbone(pretrained.SIGLIP).to_device(model.device)
    encoder, more = model.encoder, (0, siglip.width)
    scales = [*(encoder.scales or [1.0] * len(encoder.backbones)), 1.0]
    encoder = replace(encoder, backbones=[*encoder.backbones, siglip], scales=scales)
    config = replace(model.config, backbone=f"{model.config.backbone}+{pretrained.SIGLIP}")
    encoder, head = new_head(model.tree, encoder, config)
    state = model.head.state_dict()
    state["neck.centre"] = F.pad(state["neck.centre"], more)
    state["neck.projection"] = F.pad(state["neck.projection"], (0, 0, *more))
    head.load_state_dict(state)
    exemplars = model.exemplars._replace(features=F.pad(model.exemplars.features, more))
    return Model(model.tree, config, encoder, head, model.calibration, exemplars)
