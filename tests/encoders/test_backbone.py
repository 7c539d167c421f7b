import numpy as np
import pytest
import timm

import hrn


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 2}),  # two class tokens, in a subclass
        ("cait_xxs24_224", {"depth": 1}),  # blocks that take the class token apart
        ("swin_tiny_patch4_window7_224", {"depths": [1] * 4, "embed_dim": 24}),  # channels last
    ],
)
def test_other_timm_families_train_reload_and_explain(architecture, arguments, quick):
    model = timm.create_model(architecture, **arguments)
    timm.models.save_for_hf(model, "weights", model_args=arguments, safe_serialization=True)
    trained = hrn.train(**quick | {"backbone": "local-dir:weights"})
    loaded, photo = hrn.load(device="cpu"), quick["data"].parent / "photos/0000.jpg"
    np.testing.assert_allclose(loaded.probabilities(photo), trained.probabilities(photo), atol=1e-6)
    assert loaded.explain(photo).maps.shape == (3, 64, 64)
