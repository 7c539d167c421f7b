"""Random crops, flips and light for a batch of pixels, made on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_PAPER_PADDING = 8


def paper_augmentation(pixels: Tensor, size: int) -> Tensor:
    """A random crop after padding with black, flipped half the time. [B, 3, R, R] to size."""
    count, side = len(pixels), pixels.shape[-1]
    room = side - size + 2 * _PAPER_PADDING
    corner = torch.randint(room + 1, (count, 2), device=pixels.device) - _PAPER_PADDING
    extent = torch.full((count, 2), size / side, device=pixels.device)
    return _crop_and_flip(pixels, (2 * corner + size) / side - 1, extent, size)


def random_augmentation(pixels: Tensor, size: int) -> Tensor:
    """A crop of 35 to 100% of the area, flipped half the time, in slightly other light."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(len(pixels), *shape, device=pixels.device).uniform_(low, high)

    area, aspect = uniform(0.35, 1), uniform(-math.log(4 / 3), math.log(4 / 3)).exp()
    extent = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp(max=1)
    # The outermost pixels' centres bound the crop, or the black beyond them would bleed in.
    inside = 1 - 1 / pixels.shape[-1]
    crops = _crop_and_flip(pixels, inside * uniform(-1, 1, 2) * (1 - extent), inside * extent, size)
    grey = crops.mean(dim=(1, 2, 3), keepdim=True)
    contrast, brightness = uniform(0.8, 1.2, 1, 1, 1), uniform(0.8, 1.2, 1, 1, 1)
    return (brightness * grey.lerp(crops, contrast)).clamp(0, 255)


def _crop_and_flip(pixels: Tensor, centre: Tensor, extent: Tensor, size: int) -> Tensor:
    """Sample a box from each photo. `centre` and `extent` are [B, 2], for a photo of -1 to 1."""
    steps = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    flip = 2 * torch.randint(2, (len(pixels), 1), device=pixels.device) - 1
    x = centre[:, :1] + flip * extent[:, :1] * steps
    y = centre[:, 1:] + extent[:, 1:] * steps
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    crops = F.grid_sample(pixels.float(), grid, align_corners=False)
    return crops.contiguous(memory_format=torch.channels_last)
