import pytest
import torch

from hrn import devices
from hrn.errors import HrnError


@pytest.fixture
def gpu(monkeypatch):
    """Pretend that there is one GPU, of some compute capability."""

    def install(capability):
        for name, value in {
            "is_available": True,
            "device_count": 1,
            "set_device": None,
            "get_device_name": "card",
            "get_device_capability": capability,
            "get_arch_list": ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"],
        }.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return install


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)])
def test_a_gpu_with_kernels_is_chosen(capability, gpu):
    gpu(capability)
    assert devices.pick_device().type == "cuda"


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (11, 0)])
def test_a_gpu_without_kernels_is_passed_over_or_refused(capability, gpu, caplog):
    gpu(capability)
    assert devices.pick_device().type == "cpu" and "no kernels" in caplog.text
    with pytest.raises(HrnError, match="no kernels"):
        devices.pick_device("cuda")
