import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from fusedml.models import BertConfig, BertForMaskedLM
from fusedml.training import vocabulary
from fusedml.training.corpus import Corpus
from fusedml.training.labelled import Columns, read_labelled
from tests.support.bert import SMALL
from tests.support.commands import assert_one_line_error, files, fusedml, metrics, weights
from tests.support.text import PHRASES

CLEAN = 'text,label\n"red foxes,\njump",b\nblue whales,a\n'


@pytest.fixture(autouse=True)
def tokenizer(in_a_folder_with_a_corpus):
    tokenizer = vocabulary.train_tokenizer(Corpus([Path("corpus.txt")]), 200)
    BertForMaskedLM(BertConfig(**SMALL | {"vocab_size": tokenizer.get_vocab_size()})).save_pretrained("base")
    vocabulary.save_tokenizer(tokenizer, Path("base"), 16)
    Path("clean.csv").write_text(CLEAN)
    return tokenizer


def test_from_a_table_to_a_classifier_that_the_pipeline_loads():
    rng = random.Random(0)
    for name in ("train.csv", "test.csv"):
        rows = [f"{phrase} {rng.choice(['', '.', 'jump'])},{phrase.split()[1]}" for phrase in PHRASES * 16]
        Path(name).write_text("\n".join(["Text,Animal", *rows]))
    flags = ["--eval", "test.csv", "--epochs", 25, "--lr", 1e-2]
    result = fusedml("finetune", "base", "train.csv", "--out", "run", *flags)
    assert "Accuracy on test.csv: 100.0%" in result.stdout
    assert metrics(Path("run"))[-1]["step"] == pytest.approx(25 * 96 / 32, abs=2)
    classify = transformers.pipeline("text-classification", "run", device="cpu")
    assert [each["label"] for each in classify(PHRASES)] == [phrase.split()[1] for phrase in PHRASES]


def test_pairs_are_framed_and_cut_as_the_pipeline_does():
    pairs = [(" ".join(PHRASES[:count]), PHRASES[count]) for count in range(1, 6)]
    rows = [json.dumps({"a": a, "b": b, "id": 0, "label": 9 + index % 2}) for index, (a, b) in enumerate(pairs)]
    Path("pairs.jsonl").write_text("\n".join(rows))
    flags = ["--text-field", "a", "--pair-field", "B", "--eval", "pairs.jsonl", "--lr", 1e-2]
    assert "3 of them are cut short at 16" in fusedml("finetune", "base", "pairs.jsonl", "--out", "run", *flags).stdout

    model = transformers.AutoModelForSequenceClassification.from_pretrained("run")
    assert model.config.id2label == {0: "9", 1: "10"}
    batch = transformers.AutoTokenizer.from_pretrained("run")(pairs, padding=True, truncation=True, return_tensors="pt")
    loss = model(**batch, labels=torch.arange(5) % 2).loss.item()
    assert metrics(Path("run"))[-1]["held_out_loss"] == pytest.approx(
        loss, abs=0.02 if torch.cuda.is_available() else 1e-5
    )


@given(st.integers(1, 30), st.integers(1, 30), st.integers(5, 40))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_pair_is_cut_where_the_tokenizer_would(tokenizer, first, second, seq_len):
    texts = "red " * first, "blue " * second
    Path("pair.csv").write_text(f"text,other,label\n{','.join(texts)},a\nx,y,b\n")
    table = read_labelled(Path("pair.csv"), "utf-8", Columns("text", "other", None), tokenizer, seq_len)
    cutting = Tokenizer.from_str(tokenizer.to_str())
    cutting.enable_truncation(seq_len)
    sides = cutting.encode(*texts).sequence_ids
    assert (table.first.lengths[0], table.second.lengths[0]) == (sides.count(0), sides.count(1))


def test_one_long_row_does_not_change_the_batch_size():
    Path("long.csv").write_text("text,label\n" + "red,a\n" * 60 + "blue " * 20 + ",b\n")
    assert fusedml("finetune", "base", "long.csv", "--out", "run", "--epochs", 1, "--batch-size", 2).exit_code == 0
    assert metrics(Path("run"))[-1]["step"] == pytest.approx(31, abs=1)


def test_it_resumes_and_takes_a_classifier_for_other_labels():
    run = ["finetune", "base", "clean.csv", "--epochs", 4, "--out"]
    assert fusedml(*run, "unbroken").exit_code == fusedml(*run, "run", "--max-minutes", 1e-9).exit_code == 0
    assert_one_line_error(fusedml(*run, "run", "--resume", "--eval", "clean.csv"), "the table of --eval has changed")
    assert "  loss " in fusedml(*run, "run", "--resume").stdout
    torch.testing.assert_close(weights(Path("run")), weights(Path("unbroken")), rtol=0, atol=0)
    Path("three.csv").write_text(CLEAN + "old owls,c\n")
    assert fusedml("finetune", "run", "three.csv", "--out", "again", "--epochs", 1).exit_code == 0
    assert BertConfig.from_pretrained("again").label2id == {"a": 0, "b": 1, "c": 2}


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        ' Label , TEXT,note\n\nb ,"red foxes,\njump",x\n,,\na,blue whales\n',
        'Animals\n\ntext;kind\n"red foxes,\njump";b\nblue whales;a\n;\n',
        'sep=\t\ntext\tlabel\n"red foxes,\njump"\tb\nblue whales\ta',
        '"text", "label"\n"red foxes,\njump", "b"\n\ufeffText,Label\n"blue whales", "a"\n',
        'text,label\n"red foxes,\njump",b\nlabel,text\na,blue whales\n',
    ],
    ids=[
        "BOM and CRLF",
        "case and empty rows",
        "title and semicolons",
        "tabs",
        "spaces and joined files",
        "joined in another order",
    ],
)
def test_however_the_table_was_saved_it_is_the_same(content, tokenizer):
    Path("saved.CSV").write_bytes(content.encode())
    saved, clean = (
        read_labelled(Path(name), "utf-8", Columns("text", None, None), tokenizer, 16)
        for name in ("saved.CSV", "clean.csv")
    )
    assert saved.digest == clean.digest
    assert (clean.names, clean.labels.tolist()) == (["a", "b"], [1, 0])


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("text,a,b\nx,1,2\n", [], "line 2, has no 'label' among 'text', 'a', 'b'; choose one with --label-field"),
        (CLEAN + "owls,\n", [], "line 5, has nothing in its 'label'"),
        (CLEAN + "owls,A\n", [], "the labels 'a' and 'A', which differ only in form"),
        ("text,label\nx,1\ny,1.0\n", [], "the labels '1' and '1.0'"),
        ("id,text\n" + "".join(f"{row},x\n" for row in range(20)), [], "have a label of their own, such as '0'"),
        ("text,label\nx,a\n", [], "needs at least two"),
        ("text,label\n", [], "holds no rows"),
        ("text,label\nx,a\ny,c\n", ["--eval", "clean.csv"], "clean.csv, line 2, has the label 'b', which no training"),
        (CLEAN, ["--pair-field", "second"], "choose one with --pair-field"),
        (CLEAN, ["--label-field", "Text"], "must name different columns"),
        (CLEAN, ["--seq-len", 21], "the model has 20 positions"),
        (CLEAN, ["--out", "base"], "already holds a run"),
        (CLEAN, ["--eval", "corpus.txt"], "corpus.txt must be a table"),
    ],
)
def test_a_fault_gets_one_line_and_leaves_the_disk_alone(content, flags, message, tmp_path):
    Path("bad.csv").write_text(content)
    before = files(tmp_path)
    assert_one_line_error(fusedml("finetune", "base", "bad.csv", "--out", "run", *flags), message)
    assert files(tmp_path) == before
