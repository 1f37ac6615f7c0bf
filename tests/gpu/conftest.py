from types import SimpleNamespace

import pytest
import torch

from fedmm_audit import devices


@pytest.fixture
def gpu(request):
    """Makes CUDA, or the stand-in for it, the current device."""
    stand_in = request.config.pluginmanager.get_plugin("stand_in_gpu")
    if not (stand_in or torch.cuda.is_available()):
        pytest.skip("needs CUDA, or -p stand_in_gpu")

    def count_operations():
        if stand_in:
            return stand_in.operations
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    device_type = stand_in.NAME if stand_in else "cuda"
    devices.use(device_type)
    yield SimpleNamespace(device_type=device_type, count_operations=count_operations)
    devices.use("cpu")


@pytest.fixture
def on_both(gpu):
    """Runs some work on the CPU and on a GPU, which it must use, and returns both results."""
    devices.use("cpu")

    def run(work):
        on_cpu, operation_count = work(), gpu.count_operations()
        devices.use(gpu.device_type)
        try:
            on_gpu = work()
        finally:
            devices.use("cpu")
        assert gpu.count_operations() > operation_count + 20
        return on_cpu, on_gpu

    return run
