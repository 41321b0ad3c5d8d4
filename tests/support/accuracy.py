"""The one accuracy rule: against float64, at most twice PyTorch's own error in that dtype, plus a floor."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedml
from tests.support import DEVICE
from tests.support.launches import recorded_launches

# As a share of the largest value: one rounding in half precision, and a few in float32, where the
# hardware's exponential and the order of a sum also count.
FLOOR = {torch.float16: 2**-11, torch.bfloat16: 2**-8, torch.float32: 2**-20}


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def assert_within_rule(name, ours, theirs, exact, floor=None):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
    if exact.numel():
        error, their_error = ((result.double() - exact).abs().max().item() for result in (ours, theirs))
        allowed = 2 * their_error + (floor or FLOOR[ours.dtype]) * exact.abs().max().item()
        assert error <= allowed, f"{name}: error {error:.3g}, PyTorch's {their_error:.3g}, allowed {allowed:.3g}"


def output_and_gradients(operation, inputs, grad_output=None):
    """Also returns the output's gradient, which is random unless given. Dropout gets the same seed each time."""
    leaves = {name: None if value is None else value.detach().requires_grad_() for name, value in inputs.items()}
    given = {name: leaf for name, leaf in leaves.items() if leaf is not None}
    with torch.random.fork_rng([DEVICE] if DEVICE.type == "cuda" else []):
        torch.manual_seed(1)
        output = operation(**leaves)
    if grad_output is None:
        grad_output = randn(*output.shape, dtype=output.dtype)
    grads = torch.autograd.grad(output, list(given.values()), grad_output.to(output.dtype))
    return {"output": output.detach(), **dict(zip(given, grads, strict=True))}, grad_output


def assert_accurate(operation, inputs, kernels, plain=None, floor=None):
    """Holds the output and each input's gradient to the rule, and asserts that `kernels` were launched.

    PyTorch's result comes from `plain`, or else from the same call on the reference backend.
    """
    with fusedml.use_backend("triton"), recorded_launches() as launched:
        ours, grad_output = output_and_gradients(operation, inputs)
    assert set(kernels) <= set(launched)

    doubles = {name: None if value is None else value.double() for name, value in inputs.items()}
    # torch's fused attention backends are wrong on some masks, so the oracle is the math one.
    with fusedml.use_backend("reference"), sdpa_kernel(SDPBackend.MATH):
        theirs, _ = output_and_gradients(plain or operation, inputs, grad_output)
        exact, _ = output_and_gradients(plain or operation, doubles, grad_output)
    for name in ours:
        assert_within_rule(name, ours[name], theirs[name], exact[name], floor)
    return ours
