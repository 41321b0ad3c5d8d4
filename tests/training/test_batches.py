"""From tokens to masked batches."""

from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedml.models import BertConfig, BertForMaskedLM, BertForPreTraining
from fusedml.training.batches import Batches, Sharing
from fusedml.training.masking import Masker, draws
from fusedml.training.next_sentence import Pairer
from fusedml.training.objective import Objective
from fusedml.training.split import Spans, hold_out, training_counts
from fusedml.training.vocabulary import continues_word
from tests.support.bert import SMALL
from tests.support.text import story_objective

PAD, UNK, CLS, SEP, MASK = range(5)
document_lengths = st.lists(st.one_of(st.integers(1, 30), st.integers(1, 900)), min_size=1, max_size=40)


def covered(spans):
    return [index for start, length in zip(*spans, strict=True) for index in range(start, start + length)]


@pytest.fixture
def tokenizer(tmp_path):
    return story_objective(tmp_path, lambda _: None)[0]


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


@given(lengths=document_lengths, seq_len=st.integers(3, 40), spare=st.integers(0, 200), parts=st.integers(1, 4))
def test_packing_loses_nothing_and_never_joins_documents(tokenizer, lengths, seq_len, spare, parts):
    boundaries = np.cumsum([0, *lengths])
    tokens, documents = np.arange(boundaries[-1]) + 100, Spans(boundaries[:-1], np.array(lengths))
    sharing = Sharing(parts, range(parts), fixed_shapes=True)
    text = Objective(None, tokens, documents, tokenizer, Masker(tokenizer), seq_len, seq_len + spare, sharing)
    seen = []
    for part in (part for batch in text.batches.once() for part in batch.parts):
        ids, positions, types, cu_seqlens = text.framer.inputs(text.framer.frame(text.pieces.take(part.members)))
        assert (len(ids), len(cu_seqlens)) == (text.batches.part_tokens, text.batches.part_examples + 1)
        for start, end in pairwise(cu_seqlens.unique().tolist()):
            first, *words, last = ids[start:end].tolist()
            assert (first, last, positions[start:end].tolist()) == (CLS, SEP, list(range(end - start)))
            assert len(words) <= seq_len - 2
            assert not set(words[1:]) & set(boundaries + 100)
            seen += words
        assert (ids[cu_seqlens[-1] :] == PAD).all()
        assert not types.any()
    assert seen == tokens.tolist()


@given(lengths=st.lists(st.integers(3, 16), min_size=1, max_size=60), done=st.integers(0, 9))
def test_the_order_follows_the_seed_from_any_point(lengths, done):
    batches = Batches(np.array(lengths), 100, Sharing())
    whole = list(islice(batches.shuffled(0), 12))
    resumed = batches.shuffled(0, sum(batch.examples for batch in whole[:done]))
    for batch, again in zip(whole[done:], resumed, strict=False):
        assert batch.parts[0].members.tolist() == again.parts[0].members.tolist()
    members = np.concatenate([batch.parts[0].members for batch in whole])
    assert sorted(members[: len(lengths)]) == list(range(len(lengths)))


def test_batches_differ_by_seed_and_are_nearly_full():
    batches = Batches(np.arange(200) % 14 + 3, 512, Sharing())
    first, other = (list(islice(batches.shuffled(seed), 20)) for seed in (0, 1))
    assert len({batch.parts[0].members.tobytes() for batch in first + other}) == 40
    assert min(batch.tokens for batch in first) > 512 - 16


@pytest.mark.parametrize("kind", [BertForMaskedLM, BertForPreTraining])
@pytest.mark.parametrize("whole_words", [False, True])
def test_a_batch_has_the_same_loss_however_it_is_divided_or_padded(kind, whole_words, tmp_path):
    model = kind(BertConfig(**SMALL | {"vocab_size": 90}))
    results = []
    for sharing in (Sharing(), Sharing(3, range(3)), Sharing(2, range(2), fixed_shapes=True)):
        _, text = story_objective(tmp_path, lambda _: model, 16, 200, sharing, whole_words=whole_words)
        encoded = [text.encode(part, 5, 7) for part in next(text.batches.shuffled(0)).parts]
        results.append([sum(text.losses(*inputs) for inputs, _ in encoded), np.sum([n for _, n in encoded], 0)])
        assert len(encoded) == sharing.parts
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])


def test_masking_shares(tokenizer):
    ids = np.random.default_rng(0).integers(5, 90, 200_000)
    masked = Masker(tokenizer).mask(ids, draws((0, 1), 0, len(ids)))
    assert len(masked.slots) == pytest.approx(30_000, rel=0.02)
    assert (masked.labels == ids[masked.slots]).all()
    shown = masked.ids[masked.slots]
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == masked.labels).mean() == pytest.approx(0.1, abs=0.01)
    assert len(set(shown)) == 90
    assert (np.delete(masked.ids, masked.slots) == np.delete(ids, masked.slots)).all()


def test_draws_depend_on_the_key_and_the_position_alone():
    assert (draws((3, 4), 0, 50)[20:] == draws((3, 4), 20, 50)).all()
    assert not set(draws((3, 4), 0, 50)) & set(draws((3, 5), 0, 50))


def test_special_tokens_are_never_targets(tokenizer):
    ids = np.array([CLS, 9, UNK, 8, SEP, CLS, 7, SEP, PAD, PAD])
    masked = Masker(tokenizer, share=1.0).mask(ids, draws((0,), 0, 10), always_hide=True)
    assert masked.labels.tolist() == [9, 8, 7]
    assert masked.ids.tolist() == [CLS, MASK, UNK, MASK, SEP, CLS, MASK, SEP, PAD, PAD]


def test_a_word_is_masked_whole_or_not_at_all(tokenizer):
    ids = np.array(tokenizer.encode("quietly whales crumbs " * 300).ids)
    continues = continues_word(tokenizer)[ids]
    hidden = Masker(tokenizer, whole_words=True).mask(ids, draws((0,), 0, len(ids)), always_hide=True).ids == MASK
    assert continues.sum() > 300
    assert (hidden[continues] == hidden[np.flatnonzero(continues) - 1]).all()
    assert hidden.mean() == pytest.approx(0.15, abs=0.04)


def test_pairs_are_cut_at_sentences_and_half_are_swapped(tokenizer):
    stop = tokenizer.token_to_id(".")
    tokens = np.tile([*tokenizer.encode("red owls", add_special_tokens=False).ids, stop], 4000)
    documents = Spans(np.arange(0, len(tokens) - 300, 300), np.full(len(range(0, len(tokens) - 300, 300)), 201))
    pieces = documents.cut(40)
    members = np.arange(len(pieces.starts)).repeat(5)
    bits = draws((0,), 0, 3 * len(members)).reshape(-1, 3)
    first, second, labels = Pairer(tokens, documents, pieces, tokenizer).pair(members, bits)
    paired, whole = labels != -100, pieces.lengths[members] == 40
    assert (paired == (pieces.lengths[members] > 1)).all()
    assert labels[paired].mean() == pytest.approx(0.5, abs=0.05)
    assert ((first.starts + first.lengths == second.starts) == (labels == 0))[paired].all()
    assert (first.lengths + second.lengths <= 40).all()
    assert (tokens[first.starts + first.lengths - 1] == stop)[whole].all()
    assert (second.starts % 300 + second.lengths <= 201).all()
    assert second.lengths[labels == 1].mean() == pytest.approx(second.lengths[labels == 0].mean(), rel=0.15)
