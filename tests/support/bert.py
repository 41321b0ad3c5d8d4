"""A small BERT, beside transformers' with the same weights."""

import torch

from fusedml import models
from tests.support import DEVICE

SMALL = {
    "vocab_size": 41,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 20,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def twins(name, **changes):
    import transformers

    theirs = getattr(transformers, name)(transformers.BertConfig(**SMALL | changes))
    for param in theirs.parameters():  # biases of zero and weights of one would hide mistakes
        param.data += 0.1 * torch.randn_like(param)
    ours = getattr(models, name)(models.BertConfig(**SMALL | changes))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(DEVICE).eval(), theirs.to(DEVICE).eval()


def padded_batch():
    """Whole, padded on the right, padded on the left, and with holes."""
    mask = torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [0] * 3 + [1] * 6, [1, 0, 1, 1, 0, 0, 1, 1, 0]])
    batch = {"input_ids": torch.randint(41, (4, 9)), "token_type_ids": torch.randint(2, (4, 9))}
    return {name: tensor.to(DEVICE) for name, tensor in (batch | {"attention_mask": mask}).items()}


def some_labels(batch):
    ids = batch["input_ids"]
    return torch.where(torch.rand(ids.shape, device=DEVICE) < 0.4, torch.randint_like(ids, 41), -100)
