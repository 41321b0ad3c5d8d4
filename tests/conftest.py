import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import fusedml
from tests.support import ON_GPU

# torch demands this before it lets cuBLAS run under use_deterministic_algorithms.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
torch.backends.cudnn.allow_tf32 = False  # on by default, and too coarse for comparing twins
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if not ON_GPU:
    import tests.support.interpreter  # noqa: F401

settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """After a kernel faults, every CUDA call in that process fails. Exiting lets a new worker take the rest."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("FUSEDML_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def in_a_folder_with_a_corpus(tmp_path, monkeypatch):
    from tests.support.text import story

    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(story())


@pytest.fixture
def launches():
    """Runs the test on the Triton kernels, checked, and lists the name of each one launched."""
    from tests.support.launches import checked_kernels

    with checked_kernels() as names:
        yield names


@pytest.fixture(params=["one pass", "two passes"])
def either_attention_backward(request, launches, monkeypatch):
    """For tests with 65 to 128 keys, which in half precision are few enough for one pass."""
    if request.param == "two passes":
        monkeypatch.setattr("fusedml.kernels.attention.backward._key_class", lambda _: 0)
    yield
    assert request.param == "one pass" or "attention_query_gradient" in launches


@pytest.fixture(params=["triton", "reference"])
def either_backend(request, launches):
    """Runs the test on each backend, and checks that kernels ran on the one and not on the other."""
    with fusedml.use_backend(request.param):
        yield
    assert bool(launches) == (request.param == "triton")
