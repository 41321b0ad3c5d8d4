"""What must hold for every differentiable operation."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedml
from tests.support import DEVICE
from tests.support.accuracy import output_and_gradients
from tests.support.operations import EVERY_OPERATION, WITH_DROPOUT

pytestmark = pytest.mark.usefixtures("launches")
every_operation = pytest.mark.parametrize("make", EVERY_OPERATION)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def transposed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def sliced(tensor):
    larger = tensor.new_full([size + 3 for size in tensor.shape], torch.nan)
    return larger[tuple(slice(1, 1 + size) for size in tensor.shape)].copy_(tensor)


@every_operation
@pytest.mark.parametrize("rearranged", [transposed, sliced])
def test_strides_change_nothing(make, rearranged, launches):
    call = make(9, torch.float32, 0.2)
    expected, grad = output_and_gradients(call.run, call.inputs)
    inputs = {name: rearranged(tensor) for name, tensor in call.inputs.items()}
    torch.testing.assert_close(output_and_gradients(call.run, inputs, rearranged(grad))[0], expected)
    assert call.kernel in launches


@every_operation
def test_the_stride_zero_gradient_of_a_sum(make):
    call = make(9, torch.float32, 0.0)
    one = torch.ones((), device=DEVICE)
    summed, _ = output_and_gradients(lambda **inputs: call.run(**inputs).sum(), call.inputs, one)
    ones = torch.ones_like(call.run(**call.inputs))
    expected, _ = output_and_gradients(call.run, call.inputs, ones)
    assert_same(summed | {"output": one}, expected | {"output": one})


@every_operation
def test_backward_twice_doubles_the_gradient_and_overwrites_nothing(make):
    call = make(9, torch.float16, 0.2)
    before = {name: tensor.clone() for name, tensor in call.inputs.items()}
    output = call.run(**{name: tensor.requires_grad_() for name, tensor in call.inputs.items()})
    grad = torch.randn_like(output)
    kept = output.detach().clone(), grad.clone()
    output.backward(grad, retain_graph=True)
    doubled = [2 * tensor.grad for tensor in call.inputs.values()]
    output.backward(grad)
    assert_same([tensor.grad for tensor in call.inputs.values()], doubled)
    assert_same((call.inputs, output, grad), (before, *kept))


@every_operation
def test_an_empty_batch(make):
    call = make(0, torch.float32, 0.2)
    ours, grad = output_and_gradients(call.run, call.inputs)
    with fusedml.use_backend("reference"):
        assert_same(ours, output_and_gradients(call.run, call.inputs, grad)[0])


@every_operation
def test_double_backward_raises(make):
    call = make(3, torch.float32, 0.0)
    inputs = {name: tensor.requires_grad_() for name, tensor in call.inputs.items()}
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(call.run(**inputs).sum(), list(inputs.values()), create_graph=True)


@every_operation
def test_autocast_gives_the_dtypes_of_the_reference(make):
    call = make(9, torch.float32, 0.0)
    call.inputs = {name: tensor.float() for name, tensor in call.inputs.items()}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, grad = output_and_gradients(call.run, call.inputs)
        with fusedml.use_backend("reference"):
            theirs, _ = output_and_gradients(call.run, call.inputs, grad)
    for name in ours:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0.04 * theirs[name].abs().max().item())


@pytest.mark.parametrize("make", WITH_DROPOUT)
def test_dropout_follows_the_seed_and_survives_checkpointing(make):
    call = make(9, torch.float32, 0.3)
    assert not torch.equal(call.run(**call.inputs), call.run(**call.inputs))
    expected, grad = output_and_gradients(call.run, call.inputs)

    def checkpointed(**inputs):
        return checkpoint(call.run, *inputs.values(), use_reentrant=False)

    assert_same(output_and_gradients(checkpointed, call.inputs, grad)[0], expected)


@every_operation
@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_compiles_to_one_graph_for_any_number_of_rows(make, backend, launches):
    torch.compiler.reset()
    with fusedml.use_backend(backend), torch._dynamo.config.patch(recompile_limit=2):
        for rows in (9, 20, 31):
            call = make(rows, torch.float32, 0.2 if backend == "triton" else 0.0)
            expected, grad = output_and_gradients(call.run, call.inputs)
            launches.clear()
            compiled = torch.compile(call.run, fullgraph=True, backend="aot_eager")
            torch.testing.assert_close(output_and_gradients(compiled, call.inputs, grad)[0], expected)
            assert (call.kernel in launches) == (backend == "triton")
