import pytest
import torch

from tiwizi.devices import get_device, list_fast_precisions


@pytest.mark.parametrize(
    ("environment", "has_cuda", "has_mps", "device", "precisions"),
    [
        ({}, True, False, "cuda:0", ["fp16", "fp32"]),
        ({"LOCAL_RANK": "1"}, True, False, "cuda:1", ["bf16", "fp16", "fp32"]),
        ({"ACCELERATE_USE_CPU": "True"}, True, True, "cpu", ["fp32"]),
        ({}, False, True, "mps", ["fp32"]),
        ({}, False, False, "cpu", ["fp32"]),
    ],
)
def test_device_and_precisions(monkeypatch, environment, has_cuda, has_mps, device, precisions):
    for name, value in ({"LOCAL_RANK": "0", "ACCELERATE_USE_CPU": ""} | environment).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(7, 5), (8, 0)].__getitem__)
    assert (get_device(), list_fast_precisions()) == (device, precisions)
