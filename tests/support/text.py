"""A generated corpus in which a word follows from its neighbours."""

import random

import numpy as np

from fusedml.training import cache
from fusedml.training.batches import Sharing
from fusedml.training.corpus import Corpus
from fusedml.training.masking import Masker
from fusedml.training.objective import Objective
from fusedml.training.split import Spans

PHRASES = [
    "red foxes jump high",
    "blue whales swim deep",
    "green frogs sing loud",
    "old owls watch quietly",
    "tiny ants carry crumbs",
    "wild horses run free",
]


def story(documents=40):
    rng = random.Random(0)

    def paragraph():
        return " . ".join(rng.choices(PHRASES, k=rng.randint(1, 9)))

    return "\n".join(f"{paragraph()}\n{paragraph()}\n{paragraph()}\n" for _ in range(documents))


def corpus_of(content, folder, name="corpus.txt"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Corpus([folder / name])


def story_objective(folder, model_for, seq_len=16, batch_tokens=64, sharing=None, **masking):
    """`model_for` makes the model from the size of the vocabulary."""
    corpus = corpus_of(story(), folder)
    tokenizer = cache.trained_tokenizer(corpus, 90)
    tokens, boundaries = cache.tokenized(corpus, tokenizer)
    model, documents = model_for(tokenizer.get_vocab_size()), Spans(boundaries[:-1], np.diff(boundaries))
    masker = Masker(tokenizer, **masking)
    return tokenizer, Objective(
        model, tokens, documents, tokenizer, masker, seq_len, batch_tokens, sharing or Sharing()
    )
