"""From files to cached tokens."""

import gzip
import json
import random

import pytest

from fusedml.training import cache, corpus, vocabulary
from tests.support.text import corpus_of, story

CLEAN = "One two.\nThree café.\n\nFour.\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.txt", "\ufeff" + CLEAN),
        ("windows.TXT", CLEAN.replace("\n", "\r\n")),
        ("mac.txt", CLEAN.replace("\n", "\r")),
        ("spaces.txt", "\n \n" + CLEAN.replace("\n\n", " \n\t\n\n") + "\n\n"),
        ("unended", CLEAN.rstrip()),
        ("packed.txt.GZ", gzip.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and "\r" not in value else "",
)
def test_however_it_was_saved_the_text_is_the_same(name, content, tmp_path):
    saved = corpus_of(content, tmp_path, name)
    assert list(saved.lines()) == ["One two.", "Three café.", "", "Four.", ""]
    assert saved.digest == corpus_of(CLEAN, tmp_path).digest


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "LONGEST_LINE", 10)
    assert next(corpus_of("x" * 10 + "\n", tmp_path).lines()) == "x" * 10
    with pytest.raises(ValueError, match="line 2, has over 10 characters"):
        corpus_of("ok\n" + "x" * 11 + "\n", tmp_path)


def test_the_vocabulary_is_the_same_every_time_even_with_many_ties(tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyzβδθλ", k=5)) for _ in range(300)]
    text = corpus_of(" ".join(words), tmp_path)
    first, *others = (vocabulary.train_tokenizer(text, 150) for _ in range(4))
    assert all(other.to_str() == first.to_str() for other in others)
    assert sorted(first.get_vocab().values()) == list(range(150))
    assert first.decode(first.encode(words[0].upper()).ids) == words[0]


def test_a_large_alphabet_is_covered(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    assert "[UNK]" not in vocabulary.train_tokenizer(corpus_of(text, tmp_path), 4000).encode(text).tokens


def test_special_tokens_in_the_text_are_text(tmp_path):
    text = corpus_of("a [MASK] b [SEP] c [PAD]", tmp_path)
    tokens, _ = cache.tokenized(text, cache.trained_tokenizer(text, 100))
    assert tokens.min() >= len(vocabulary.SPECIAL_TOKENS)


def test_a_given_tokenizer_does_not_truncate(tmp_path):
    text = corpus_of("red foxes jump high " * 50, tmp_path)
    tokenizer = vocabulary.train_tokenizer(text, 100)
    tokenizer.enable_truncation(8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert len(cache.tokenized(text, vocabulary.load_tokenizer(tmp_path)).tokens) == 200


def test_a_bare_tokenizer_is_given_what_training_assumes(tmp_path):
    tokenizer = vocabulary.train_tokenizer(corpus_of("red foxes", tmp_path), 100)
    bare = json.loads(tokenizer.to_str()) | {"added_tokens": [], "post_processor": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(bare))
    assert vocabulary.load_tokenizer(tmp_path).encode("red [MASK]").tokens == ["[CLS]", "red", "[MASK]", "[SEP]"]


def test_tokens_are_reused_only_for_the_same_text_and_tokenizer(tmp_path, monkeypatch):
    written, write = [], cache._write_tokens
    monkeypatch.setattr(cache, "_write_tokens", lambda *args: written.append(args) or write(*args))
    text, other_text = corpus_of(story(), tmp_path), corpus_of(story(9), tmp_path, "other.txt")
    tokenizer, other_tokenizer = cache.trained_tokenizer(text, 200), cache.trained_tokenizer(text, 70)

    tokens = cache.tokenized(text, tokenizer).tokens.tolist()
    assert (cache.tokenized(text, tokenizer).tokens.tolist(), len(written)) == (tokens, 1)
    assert len(cache.tokenized(other_text, tokenizer).tokens) < len(tokens)
    assert len(cache.tokenized(text, other_tokenizer).tokens) > len(tokens)
    for kind in ("tokens", "npy", "json"):
        for path in cache.cache_folder().glob(f"*.{kind}"):
            path.write_bytes(b"")
        assert cache.tokenized(text, cache.trained_tokenizer(text, 200)).tokens.tolist() == tokens
    assert cache.cache_folder().stat().st_mode & 0o077 == 0
