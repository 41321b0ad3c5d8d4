"""Comparing a model with its stock twin."""

import torch
from torch.utils._pytree import tree_leaves

CLOSE = {"rtol": 2e-4, "atol": 3e-5}


def perturbed(model):
    """Biases of zero and weights of one would hide mistakes."""
    for param in model.parameters():
        param.data += 0.1 * torch.randn_like(param)
    return model


def results_and_gradients(model, call):
    model.zero_grad()
    outputs = [leaf for leaf in tree_leaves(call(model)) if isinstance(leaf, torch.Tensor)]
    if learned := [output for output in outputs if output.requires_grad]:
        sum(
            (output * torch.arange(output.numel()).cos().to(output).view(output.shape)).sum() for output in learned
        ).backward()
    return outputs, {name: param.grad for name, param in model.named_parameters()}


def assert_twins(ours, theirs, call):
    """The same tensors come back from `call(model)`, and the same gradients from all of them."""
    torch.testing.assert_close(results_and_gradients(ours, call), results_and_gradients(theirs, call), **CLOSE)
