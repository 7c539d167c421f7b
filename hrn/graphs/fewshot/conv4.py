"""The small network that both few-shot papers train from random weights."""

import torch
from torch import Tensor, nn

from hrn import devices
from hrn.data.photos.views import View
from hrn.graphs.fewshot.reasoner import NODE_WIDTH

VIEW = View(84, 84)


class Conv4(nn.Module):
    """From pixels [B, 3, 84, 84], in 0 to 255, to points [B, 128]."""

    width = NODE_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            _block(3, 64),
            _block(64, 96, padding=0),
            _block(96, 128, dropout=0.4),
            _block(128, 256, dropout=0.5),
        ).to(memory_format=torch.channels_last)
        self.last = nn.Sequential(nn.Linear(256 * 5 * 5, self.width), nn.BatchNorm1d(self.width))

    def forward(self, pixels: Tensor) -> Tensor:
        with devices.autocast(pixels.device):
            maps = self.blocks(pixels / 127.5 - 1)
        return self.last(maps.float().flatten(1))


def _block(inputs: int, outputs: int, padding: int = 1, dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.MaxPool2d(2),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Dropout2d(dropout),
    )
