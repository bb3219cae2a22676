"""What the GPU's tests share. Importing it skips them where there is no GPU. llvmpipe will do."""

from functools import cache

import numpy as np
import pytest

from rlx_run import RlxError
from rlx_run.backends.reference import ReferenceBackend
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent

wgpu = pytest.importorskip("wgpu", reason="needs the gpu extra")

from rlx_run.backends.gpu.backend import GpuBackend  # noqa: E402
from rlx_run.backends.gpu.device import Device  # noqa: E402

IDS = np.random.default_rng(0).integers(0, 256, 700).tolist()
one_device = cache(Device)


@pytest.fixture(autouse=True, name="device")
def shared_device(monkeypatch):
    """Every model is loaded on the same one, so that each shader is compiled only once."""
    monkeypatch.setattr("rlx_run.backends.gpu.device.Device", one_device)
    try:
        return one_device()
    except RlxError as error:
        pytest.skip(f"needs a GPU, or Mesa's Vulkan drivers: {error}")


def both(device, program):
    """A GPU does not round activations, and nor does the reference when it is not packed."""
    gpu = GpuBackend(device, program, ModelOptions(), 64, silent)  # so that its pages must grow
    return gpu, ReferenceBackend(program, ModelOptions(packed=False), 2**20)


def assert_close(ours, expected, tolerance):
    assert ours.shape == expected.shape
    assert np.abs(ours - expected).max() <= tolerance * np.abs(expected).max()
