import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision import transforms

from hrn.images.augmentation import paper_augmentation, random_augmentation
from hrn.images.loading import mapped_ahead
from hrn.images.photo import Photo
from hrn.images.preprocessing import View


def test_the_papers_test_view_matches_torchvision():
    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    )
    wanted = transforms.CenterCrop(44)(transforms.Resize((56, 56))(picture))
    assert np.array_equal(View(44, 56)(Photo(picture)), wanted)


def test_the_papers_augmentation_is_a_whole_pixel_crop_of_the_padded_photo():
    torch.manual_seed(0)
    photo = torch.randint(1, 256, (1, 3, 24, 24), dtype=torch.uint8)
    windows = F.pad(photo.float(), (8,) * 4).unfold(2, 20, 1).unfold(3, 20, 1)[0]
    options = windows.flatten(1, 2).transpose(0, 1)
    options = torch.cat([options, options.flip(3)]).flatten(1)
    crops = paper_augmentation(photo.expand(100, -1, -1, -1), 20).flatten(1)
    distance, which = torch.cdist(crops, options, p=torch.inf).min(dim=1)
    assert distance.max() < 0.01
    assert len(which.unique()) > 80 and 30 < (which < len(options) // 2).sum() < 70


def test_random_crops_stay_inside_the_photo():
    crops = random_augmentation(torch.full((50, 3, 16, 16), 100, dtype=torch.uint8), 12)
    assert crops.shape == (50, 3, 12, 12) and crops.min() >= 80 and crops.max() <= 120
    assert crops.std(dim=(1, 2, 3)).max() < 1e-3 < crops.std()


def test_threads_keep_the_order_and_read_only_a_little_ahead():
    source = iter(range(100))
    results = mapped_ahead(lambda number: -number, source, ahead=3)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    assert next(source) == 8
