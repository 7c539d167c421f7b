"""What only a GPU can show. These tests are skipped without one."""

import copy

import numpy as np
import pytest
import torch

import hrn
from hrn import devices
from hrn.encoders.pretrained import pretrained_encoder
from hrn.fitting.step import Network, Step
from hrn.models.head import new_head
from hrn.models.method import METHODS
from hrn.taxonomy import Taxonomy
from hrn.training.setup import resolve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

TREE = Taxonomy("ab", [(top, leaf) for top in "xy" for leaf in "pqr"])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_captured_step_equals_a_plain_one_and_never_waits(optimizer, tiny_resnet, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    config, device = resolve(recipe="paper", backbone=tiny_resnet, optimizer=optimizer)
    encoder, head = new_head(TREE, pretrained_encoder(config, device), config)
    captured = Network(head, encoder.backbones[0], torch.Tensor.float).train()
    eager = copy.deepcopy(captured)
    fast = Step(captured, config, 0)
    monkeypatch.setattr(devices, "can_capture", lambda device: False)
    slow = Step(eager, config, 0)
    for number in range(8):
        pixels = torch.randint(256, (16, 3, 64, 64), device=device)
        labels = torch.randint(len(TREE), (16,), device=device)
        slow(pixels, labels, 0.3 / (1 + number))
        torch.cuda.set_sync_debug_mode("error" if number > 3 else "default")
        try:
            fast(pixels, labels, 0.3 / (1 + number))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert fast.take_totals()[0] == pytest.approx(slow.take_totals()[0], rel=0.02)


@pytest.mark.parametrize("name", sorted(METHODS))
def test_every_method_finetunes_and_then_runs_on_a_cpu(name, quick, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    settings = quick | {"recipe": "finetune", "device": "cuda", "epochs": 3, "relabel": 0.5}
    on_gpu = hrn.train(**settings, method=name, out="run")
    photos = sorted((quick["data"].parent / "photos").iterdir())[:8]
    on_cpu = hrn.load("run", "cpu").probabilities(photos)
    np.testing.assert_allclose(on_gpu.probabilities(photos), on_cpu, atol=0.1)


def test_a_gpu_without_bf16_trains_in_fp16(quick, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    classifier = hrn.train(**quick | {"recipe": "finetune", "device": "cuda"}, epochs=10)
    assert classifier.metrics["levels"][0]["oa"] > 0.45


def test_running_out_of_memory_is_a_message(quick):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.004)
    try:
        with pytest.raises(hrn.HrnError, match="--batch-size"):
            hrn.train(
                **quick | {"recipe": "paper", "device": "cuda", "image_size": 1024}, batch_size=96
            )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
