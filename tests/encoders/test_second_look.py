"""Finding the subject, with a network that attends to red and sees a picture's mean colour."""

from contextlib import nullcontext

import numpy as np
import pytest

from hrn.encoders.encoder import Encoder, Extraction, Schedule, Views
from hrn.images.photo import Photo
from hrn.images.preprocessing import View


class SeesRed:
    view, width, key = View(112, 112), 3, b""

    def __init__(self, floor):
        self.floor = floor

    def resized(self, size):
        return self

    def scheduled(self):
        return nullcontext(Schedule(4, 1))

    def extract(self, pictures):
        pixels = np.stack(pictures).astype(np.float32) / 255
        red = pixels[..., 0].reshape(-1, 8, 14, 8, 14).mean(axis=(2, 4)) + self.floor
        return Extraction(pixels.mean(axis=(1, 2)), red / red.sum(axis=(1, 2), keepdims=True))


def subject(side, background, colour=(255, 0, 0), floor=1e-4):
    frame = np.full((960, 1280, 3), background, np.uint8)
    frame[500 : 500 + side, 300 : 300 + side] = colour
    encoder = Encoder([SeesRed(floor)], Views(second_look=True), cached=False)
    return encoder.encode(Photo(frame)).subject.box


def test_a_small_subject_is_found_in_steps():
    box = np.array(subject(160, (0, 0, 255))) * [1280, 960, 1280, 960]
    assert box[:2] + box[2:] / 2 == pytest.approx([380, 580], abs=40)
    assert (box[2:] > 150).all() and (box[2:] < 300).all()


def test_a_speck_is_no_subject():
    assert subject(8, (0, 0, 255), floor=1e-6) is None


def test_a_part_that_looks_like_the_whole_and_has_little_attention_is_not_cropped_to():
    assert subject(160, (0, 0, 255), colour=(255, 0, 255), floor=0.05) is None
    assert subject(160, (0, 0, 255), colour=(255, 0, 255)) is not None
