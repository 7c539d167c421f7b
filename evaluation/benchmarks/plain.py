"""The baselines of the speed benchmark, written the plain way: eager, one thing at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from pytorch_grad_cam import HiResCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from hrn import devices
from hrn.encoders.backbone import Backbone, BackboneSpec
from hrn.models.head import Head
from hrn.models.model import Model
from hrn.taxonomy import Taxonomy

_WORKERS = min(16, os.cpu_count() or 1)


class Files(Dataset):
    """Photos through Pillow transforms, each with its position."""

    def __init__(self, paths: list[Path], transform: Any) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.paths[row]).convert("RGB")), row


def state_table(tree: Taxonomy) -> Tensor:
    """[N + 1, N] which nodes each legal state holds; the last state is the empty one."""
    table = torch.zeros(len(tree) + 1, len(tree) + 1)
    return table.scatter_(1, torch.from_numpy(tree.ancestors) % len(table), 1)[:, :-1]


def looped_tree_loss(states: Tensor, potentials: Tensor, labels: Tensor) -> Tensor:
    weights = (states @ potentials.T).exp()
    losses = []
    for photo, label in enumerate(labels):
        holding = torch.where(states[:, label] > 0)[0]
        losses.append(-(weights[holding, photo].sum() / weights[:, photo].sum()).log())
    return torch.stack(losses).mean()


def authors_steps(
    tree: Taxonomy,
    backbone: Backbone,
    head: Head,
    paths: list[Path],
    labels: Tensor,
    batch_size: int,
) -> Iterator[float]:
    """Train the paper's model as its authors' loop does, yielding each step's loss."""
    size, device, network = (
        backbone.view.size,
        backbone.device,
        torch.nn.ModuleList([backbone, head]),
    )
    augment = [
        transforms.Resize((backbone.view.resize,) * 2),
        transforms.RandomCrop(size, padding=8),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
    ]
    files = Files(paths, transforms.Compose(augment))
    loader = DataLoader(
        files,
        batch_size,
        shuffle=True,
        num_workers=_WORKERS,
        drop_last=True,
        multiprocessing_context="fork",
    )
    optimizer = torch.optim.SGD(network.parameters(), 2e-4, momentum=0.9, weight_decay=5e-4)
    states, columns = state_table(tree).to(device), head.method.index.leaf_column
    network.train().to(memory_format=torch.contiguous_format)
    while True:
        for pixels, rows in loader:
            truth = labels[rows].to(device)
            feature_map = backbone.model.forward_features(pixels.to(device))
            nodes, leaves = head(backbone.pool(feature_map)).tensor_split([len(tree)], 1)
            known = columns[truth] >= 0
            loss = looped_tree_loss(states, nodes.sigmoid(), truth)
            if known.any():
                loss = loss + F.cross_entropy(leaves[known], columns[truth][known])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()


class Timm:
    """timm's usual way to run a model over photos: its transforms, a loader, half precision."""

    def __init__(self, spec: BackboneSpec, device: torch.device) -> None:
        self.model = timm.create_model(spec.architecture, **spec.arguments).eval().to(device)
        self.device = device
        data = timm.data.resolve_model_data_config(self.model)
        size = {"input_size": (3, spec.size, spec.size), "crop_pct": 1}
        self.transform = timm.data.create_transform(**data | size)

    @torch.inference_mode()
    def features(self, paths: list[Path]) -> Tensor:
        files, on_gpu = Files(paths, self.transform), self.device.type == "cuda"
        loader = DataLoader(
            files, 64, num_workers=_WORKERS, pin_memory=on_gpu, multiprocessing_context="fork"
        )
        with devices.autocast(self.device):
            return torch.cat([self.model(pixels.to(self.device)) for pixels, _ in loader]).cpu()


def map_per_level(model: Model, path: Path, nodes: list[int]) -> list[np.ndarray]:
    """One grad-cam call for each node, on a model with one ViT backbone."""
    backbone = model.encoder.backbones[0]
    picture = Image.open(path).convert("RGB").resize((backbone.view.size,) * 2)
    pixels = transforms.PILToTensor()(picture)[None].float()
    with HiResCAM(model, [backbone.model.blocks[-1].norm1], backbone.as_image) as cam:
        return [cam(pixels, [ClassifierOutputTarget(node)]) for node in nodes]
