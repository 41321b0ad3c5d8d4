"""From tokens to masked batches."""

from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedml.training.batches import Batches
from fusedml.training.masking import Masker
from fusedml.training.split import Spans, hold_out, training_counts
from tests.support.text import story_batches

PAD, UNK, CLS, SEP, MASK = range(5)
document_lengths = st.lists(st.one_of(st.integers(1, 30), st.integers(1, 900)), min_size=1, max_size=40)


def covered(spans):
    return [index for start, length in zip(*spans, strict=True) for index in range(start, start + length)]


@pytest.fixture
def tokenizer(tmp_path):
    return story_batches(tmp_path)[0]


@settings(max_examples=60)
@given(lengths=document_lengths)
def test_every_token_is_trained_on_or_held_out(lengths):
    boundaries = np.cumsum([0, *lengths])
    split = hold_out(boundaries)
    training, held_out = covered(split.training), covered(split.held_out)
    if "too short" in split.description:
        assert len(training) == sum(lengths) < 400
        return
    assert sorted(training + held_out) == list(range(sum(lengths)))
    assert 0 < len(held_out) <= sum(lengths) / 5
    assert "the end of" in split.description or set(split.held_out.starts) <= set(boundaries)
    tokens = np.arange(sum(lengths)) % 7
    assert training_counts(tokens, split, 7).tolist() == np.bincount(tokens[training]).tolist()


@given(lengths=document_lengths, seq_len=st.integers(3, 40), spare=st.integers(0, 200))
def test_packing_loses_nothing_and_never_joins_documents(tokenizer, lengths, seq_len, spare):
    boundaries = np.cumsum([0, *lengths])
    tokens = np.arange(boundaries[-1]) + 100
    batches = Batches(tokens, Spans(boundaries[:-1], np.array(lengths)), tokenizer, seq_len, seq_len + spare)
    seen = []
    for vector in batches.once():
        ids, positions, _, (cu_seqlens, *_) = batches.unpack(vector)
        for start, end in pairwise(cu_seqlens.unique().tolist()):
            first, *words, last = ids[start:end].tolist()
            assert (first, last, positions[start:end].tolist()) == (CLS, SEP, list(range(end - start)))
            assert len(words) <= seq_len - 2
            assert not set(words[1:]) & set(boundaries + 100)
            seen += words
        assert (ids[batches.real_tokens(vector) :] == PAD).all()
    assert seen == tokens.tolist()


def test_the_order_follows_the_seed_and_batches_are_nearly_full(tmp_path):
    _, batches = story_batches(tmp_path, 16, 512)
    first, again, other = (torch.stack(list(islice(batches.shuffled(seed), 20))) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.unique(dim=0)) == 20
    assert min(map(batches.real_tokens, first)) > 512 - 16


def test_masking_shares(tokenizer):
    ids = torch.randint(5, 100, (200_000,), dtype=torch.int32)
    ids[100_000:] = PAD
    masked = Masker(tokenizer, ids.device).for_training(ids)
    used = masked.labels != -100
    slots = masked.slots[used]
    assert used.sum() == masked.targets == pytest.approx(15_000, abs=1)
    assert len(masked.slots.unique()) == len(masked.slots)
    assert torch.equal(masked.labels[used], ids[slots])
    assert (masked.ids[slots] == MASK).float().mean().item() == pytest.approx(0.8, abs=0.01)
    assert (masked.ids[slots] == ids[slots]).float().mean().item() == pytest.approx(0.1, abs=0.01)
    assert torch.equal(masked.ids.index_fill(0, slots, 0), ids.index_fill(0, slots, 0))


def test_special_tokens_are_never_targets(tokenizer):
    ids = torch.tensor([CLS, 9, UNK, 8, SEP, CLS, 7, SEP, PAD, PAD])
    masked = Masker(tokenizer, ids.device, share=1.0).for_evaluation(ids, torch.Generator())
    assert sorted(masked.labels[masked.labels != -100].tolist()) == [7, 8, 9]
    assert masked.ids.tolist() == [CLS, MASK, UNK, MASK, SEP, CLS, MASK, SEP, PAD, PAD]
