import warnings
from types import SimpleNamespace

import pytest
import torch

import fusedml
from fusedml import backend, functional, reference
from tests.support import DEVICE
from tests.support.launches import recorded_launches
from tests.support.processes import run_python


def test_cpu_tensors_run_the_reference():
    with recorded_launches() as launched:
        functional.bias_gelu(torch.ones(2, 2), None)
    assert not launched


def test_the_choice_nests_and_is_undone_after_an_error():
    x = torch.ones(1, device=DEVICE)
    with fusedml.use_backend("triton"):
        with pytest.raises(KeyError), fusedml.use_backend("reference"):
            raise KeyError(backend.choose("test", x))
        assert backend.choose("test", x) is not reference
    assert backend.choose("test", x.cpu()) is reference


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'triton' or 'reference', not 'cuda'"), fusedml.use_backend("cuda"):
        pass


def test_forcing_triton_never_falls_back():
    with fusedml.use_backend("triton"), pytest.raises(NotImplementedError, match=r"bias_gelu .* torch\.float64"):
        functional.bias_gelu(torch.ones(1, dtype=torch.float64, device=DEVICE), None)


def test_a_cuda_input_with_no_kernel_warns_once(monkeypatch):
    class Float64OnCuda:
        is_cuda, dtype = True, torch.float64

    monkeypatch.setattr(backend, "_warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [backend.choose("bias_gelu", Float64OnCuda()) for _ in range(2)] == [reference] * 2
    assert ["torch.float64" in str(warning.message) for warning in caught] == [True]


def test_modules_leave_only_small_eager_inference_to_torch(monkeypatch):
    def on_cuda(elements):
        return SimpleNamespace(is_cuda=True, numel=lambda: elements)

    capturing = False
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    small, large = on_cuda(512 * 1024), on_cuda(513 * 1024)
    assert not backend.prefers_torch(small)
    with torch.no_grad():
        assert (backend.prefers_torch(small), backend.prefers_torch(large)) == (True, False)
        with fusedml.use_backend("triton"):
            assert not backend.prefers_torch(small)
        capturing = True
        assert not backend.prefers_torch(small)


@pytest.mark.gpu
@torch.no_grad()
def test_cuda_tensors_run_the_kernels_by_default():
    layer = fusedml.modules.TransformerEncoderLayer(256, 4, device=DEVICE).eval()
    for tokens, kernels in ((4, 0), (4096, 4)):
        with recorded_launches() as launched:
            layer(torch.randn(tokens, 256, device=DEVICE))
        assert len(launched) == kernels


def test_the_stock_interpreter_runs_float32_and_is_not_trusted_with_bfloat16():
    script = """
import torch, fusedml
with fusedml.use_backend("triton"):
    for dtype in (torch.float32, torch.bfloat16):
        try:
            print(round(fusedml.functional.bias_gelu(torch.ones(2, dtype=dtype), None)[0].item(), 2))
        except NotImplementedError as error:
            print(error)
"""
    single, half = run_python("-c", script, CUDA_VISIBLE_DEVICES="").splitlines()
    assert single == "0.84"
    assert half == "0.84" or "bfloat16 on the CPU" in half
