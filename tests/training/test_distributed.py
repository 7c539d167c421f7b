"""Two CPU processes under torchrun."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import hrn

ONE_STEP = """
import sys, torch
from hrn import distributed
from hrn.models.head import new_head
from hrn.taxonomy import Taxonomy
from hrn.encoders.pretrained import pretrained_encoder
from hrn.training.setup import resolve
from hrn.fitting.step import Network, Step

settings = {"recipe": "paper", "method": "hrn-trunk-only", "image_size": 32, "device": "cpu"}
config, device = resolve(backbone=sys.argv[1], **settings)
distributed.join(device)
torch.manual_seed(0)
tree = Taxonomy("fs", [(family, species) for family in "ab" for species in "xyz"])
encoder, head = new_head(tree, pretrained_encoder(config, device), config)
network = Network(head, encoder.backbones[0], torch.Tensor.float).train()
# The first process gets three photos, all with leaves; the second gets four, with one leaf.
pixels, labels = torch.randint(256, (7, 3, 32, 32)), torch.tensor([2, 4, 7, 0, 1, 5, -1])
Step(network, config, 0)(pixels[distributed.share(7)], labels)
gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
torch.save(gradients, f"{distributed.rank()}-of-{distributed.world_size()}.pt")
"""


def torchrun(*arguments):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_two_processes_have_the_gradients_of_one(tiny_vit, monkeypatch):
    monkeypatch.setenv("HRN_PRECISION", "fp32")
    Path("step.py").write_text(ONE_STEP)
    torchrun("step.py", tiny_vit)
    monkeypatch.setattr(sys, "argv", ["step.py", tiny_vit])
    exec(ONE_STEP, {})
    alone = torch.load("0-of-1.pt")
    assert all(gradient.any() for gradient in alone.values())
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"{rank}-of-2.pt"), alone, rtol=1e-3, atol=1e-5)


def test_two_processes_make_one_run_and_score_each_photo_once(creatures, tiny_resnet):
    flags = "--recipe finetune --epochs 2 --relabel 0.5 --image-size 64 --device cpu --json"
    printed = torchrun(
        "-m", "hrn_cli", "train", "--data", creatures, "--backbone", tiny_resnet, *flags.split()
    )
    (folder,) = Path("runs").iterdir()
    images = pd.read_csv(folder / "predictions.csv")["image"]
    assert len(images) == images.nunique() == json.loads(printed)["levels"][0]["count"] == 48
    alone = hrn.load(device="cpu").evaluate()
    assert alone["auprc"] == pytest.approx(json.loads(printed)["auprc"], abs=1e-4)
