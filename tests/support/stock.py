"""Small random models of transformers', and batches for them."""

import copy

import torch
import transformers

import fusedml
from tests.support import DEVICE
from tests.support.bert import SMALL
from tests.support.twins import perturbed

_DISTILBERT = {"vocab_size": 41, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48, "attention_dropout": 0.0}
_DISTILBERT |= dict.fromkeys(("dropout", "qa_dropout", "seq_classif_dropout"), 0.0)
_SIZES = {
    "DistilBert": _DISTILBERT,
    "Electra": SMALL | {"embedding_size": 16, "summary_last_dropout": 0.0},
    "ViT": SMALL | {"image_size": 8, "patch_size": 4, "encoder_stride": 4},
}
RIGHT = [[1] * 7, [1] * 3 + [0] * 4, [1] * 5 + [0] * 2, [1] + [0] * 6]
ANYWHERE = [[1] * 7, [0] * 3 + [1] * 4, [1, 0, 1, 1, 0, 1, 0], [0] * 7]


def stock_model(name, **changes):
    kind = getattr(transformers, name)
    sizes = _SIZES.get(kind.config_class.__name__.removesuffix("Config"), SMALL)
    return perturbed(kind(kind.config_class(**sizes | changes))).to(DEVICE).train()


def patched_and_stock(name, changes=None, **options):
    stock = stock_model(name, **changes or {})
    return fusedml.patch(copy.deepcopy(stock), **options), stock


def batch_for(name, mask=RIGHT):
    """With whatever labels the head takes. Those for tokens leave out the padding."""
    mask = torch.tensor(mask)
    batch = {"input_ids": torch.randint(3, 41, mask.shape), "attention_mask": mask}
    chosen = (torch.rand(mask.shape) < 0.5) & (mask == 1)
    if name.startswith("ViT"):
        batch = {"pixel_values": torch.randn(2, 3, 8, 8)}
    elif name.endswith("MultipleChoice"):
        batch = {key: value.view(2, 2, -1) for key, value in batch.items()} | {"labels": torch.tensor([0, 1])}
    elif name.endswith(("SequenceClassification", "NextSentencePrediction")):
        batch["labels"] = torch.tensor([0, 1, 1, 0])
    elif name.endswith("QuestionAnswering"):
        batch |= dict.fromkeys(("start_positions", "end_positions"), torch.tensor([0, 1, 2, 0]))
    elif name == "ElectraForPreTraining":
        batch["labels"] = chosen.long()
    elif name.endswith(("MaskedLM", "TokenClassification", "PreTraining")):
        batch["labels"] = torch.where(chosen, torch.randint(2, mask.shape), -100)
    if name == "BertForPreTraining":
        batch["next_sentence_label"] = torch.tensor([0, 1, 1, 0])
    return {key: value.to(DEVICE) for key, value in batch.items()}


def letter_tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, model_max_length=20)
