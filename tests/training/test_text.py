"""From files to cached tokens."""

import gzip
import json
import random
import tracemalloc

import pytest

from fusedml.training import cache, text_files, vocabulary
from fusedml.training.corpus import Corpus
from tests.support.text import corpus_of, story

CLEAN = "One two.\nThree café.\n\nFour.\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.txt", "\ufeff" + CLEAN),
        ("windows.TXT", CLEAN.replace("\n", "\r\n")),
        ("mac.txt", CLEAN.replace("\n", "\r")),
        ("spaces.txt", "\n \n" + CLEAN.replace("\n\n", " \n\t\n\n") + "\n\n"),
        (
            "rows.jsonl",
            '\ufeff{"id": 1, "Text": "One two.\\r\\nThree caf\\u00e9."}\r\n\r\n{"text": null}\n{"text": "Four."}',
        ),
        ("rows.JSONL.gz", gzip.compress('{"text": "One two.\\n\\nThree café."}\n{"text": " Four."}\n'.encode())),
        ("rows.csv", 'id,text\n1,"One two.\nThree café."\n2,Four.\n'),
        ("excel.CSV", '\ufeffMy notes;;\r\n;;\r\n TEXT ;id;\r\n"One two.\r\nThree café.";1;\r\n;;\r\n\r\nFour.\r\n'),
        ("rows.tsv", 'id\ttext\n1\t"One two.\nThree café."\n2\tFour.\n'),
        ("unended", CLEAN.rstrip()),
        ("packed.txt.GZ", gzip.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and "\r" not in value else "",
)
def test_however_it_was_saved_the_text_is_the_same(name, content, tmp_path):
    saved = corpus_of(content, tmp_path, name)
    assert list(saved.lines()) == ["One two.", "Three café.", "", "Four.", ""]
    assert saved.digest == corpus_of(CLEAN, tmp_path).digest


@pytest.mark.parametrize("content", ["text;id\nOne;1\nText, or call;2\n", "text\nOne\nText, or call\n"])
def test_a_comma_is_text_unless_the_header_has_one(content, tmp_path):
    assert list(corpus_of(content, tmp_path, "rows.csv").lines()) == ["One", "", "Text, or call", ""]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "gb18030"])
def test_a_named_encoding(encoding, tmp_path):
    (tmp_path / "other.txt").write_bytes(CLEAN.encode(encoding))
    assert Corpus([tmp_path / "other.txt"], encoding=encoding).digest == corpus_of(CLEAN, tmp_path).digest


def test_a_folder_is_read_in_order_without_hidden_files_other_kinds_or_the_output(tmp_path):
    files = {"text/a.txt": "One two.\nThree café.", "text/B/c.CSV": "text\nFour.", "text/empty.txt": ""}
    files |= dict.fromkeys(("text/.git/x.txt", "text/._a.txt", "text/photo.png", "text/run/metrics.jsonl"), "\0")
    files |= dict.fromkeys(("text/earlier/metrics.jsonl", "text/earlier/run.json"), "{}")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "text/loop").symlink_to(tmp_path / "text")
    assert Corpus([tmp_path / "text"], without=tmp_path / "text/run").digest == corpus_of(CLEAN, tmp_path).digest


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "a.jsonl, line 3, is not valid JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1, has no 'text' among 'body'; choose one with --text-field"),
        ("a.jsonl", '["a"]', "line 1, must hold a JSON object"),
        ("a.jsonl", '{"text": ["a"]}', "line 1, has a JSON list as its 'text'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1, holds half of a surrogate pair"),
        ("a.csv", "body;id\ntext;1\n", "a.csv, line 1, has no column 'text' among 'body', 'id'"),
        ("a.csv", "Notes, 2026\ntext,id\na,1\n", "delete that line if it is a title"),
        ("a.csv", 'text,id\n"a\nb",1\nc, d,2\n', "line 4, has 3 cells and its header has 2"),
        ("a.tsv", 'text\tid\n"a\t1\nb"\t2\n', "line 2, opens a quote that takes in the rows after it"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3, has a quote that is not closed"),
        ("a.csv", "text,Text\na,b\n", "two columns called 'text'"),
        ("a.csv", "text\n", "holds no text"),
        ("a.txt.gz", gzip.compress(b"words " * 999)[:-9], "not a whole gzip file"),
        ("a.csv", "id,text\n1,a\nb\n", "line 3, ends before its 'text' column"),
        ("a.csv", "Notes\nbody,id\na,1\n", "line 2, has no column 'text' among 'body', 'id'"),
        ("a.txt.bz2", "", "unpack it first"),
        ("a.parquet", "", "save it as .jsonl or .csv"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_fault_names_the_file_and_the_line(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        corpus_of(content, tmp_path, name)


def test_cased_keeps_case_and_accents(tmp_path):
    text = corpus_of("Café café cafe", tmp_path)
    for cased, expected in ((False, ["cafe", "cafe"]), (True, ["Café", "café"])):
        assert cache.trained_tokenizer(text, 100, cased).encode("Café café").tokens[1:-1] == expected


def test_a_long_text_s_vocabulary_comes_from_all_through_it(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MOST_CHARACTERS", 100)
    text = corpus_of("first\n" * 500 + "other\n" * 500, tmp_path)
    assert 90 <= sum(map(len, vocabulary._sample(text, ""))) <= 110
    assert {"first", "other"} <= vocabulary.train_tokenizer(text, 100).get_vocab().keys()


def test_tokenizing_takes_no_more_memory_for_more_text(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_CHARACTERS_AT_ONCE", 2000)
    tokenizer, peaks = cache.trained_tokenizer(corpus_of(story(), tmp_path), 100), []
    for documents in (1000, 10_000):
        (tmp_path / "long.txt").write_text("red foxes\n\n" * documents)
        tracemalloc.start()
        assert len(cache.tokenized(Corpus([tmp_path / "long.txt"]), tokenizer).boundaries) == documents + 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_an_older_checkpoint_s_word_list(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*vocabulary.SPECIAL_TOKENS, "red", "Red", "##s"]) + "\n")
    assert vocabulary.load_tokenizer(tmp_path).encode("Reds [MASK]").ids == [2, 5, 7, 4, 3]
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert vocabulary.load_tokenizer(tmp_path).encode("Reds").ids == [2, 6, 7, 3]


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "LONGEST_LINE", 10)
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
    for kind in ("tokens", "boundaries", "json"):
        for path in cache.cache_folder().glob(f"*.{kind}"):
            path.write_bytes(b"")
        assert cache.tokenized(text, cache.trained_tokenizer(text, 200)).tokens.tolist() == tokens
    assert cache.cache_folder().stat().st_mode & 0o077 == 0
