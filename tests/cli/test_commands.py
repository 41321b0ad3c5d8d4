import json
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from tests.support import ON_GPU
from tests.support.commands import SMALL, assert_one_line_error, files, fusedml, metrics
from tests.support.text import PHRASES, story

pytestmark = pytest.mark.usefixtures("in_a_folder_with_a_corpus")


def test_from_text_to_a_model_that_transformers_loads(tmp_path):
    result = fusedml("pretrain", "corpus.txt", "--out", "run", *SMALL, "--steps", 150, "--batch-tokens", 256)
    assert result.exit_code == 0
    assert "guesses:" in result.stdout
    last = metrics(tmp_path / "run")[-1]
    assert last["step"] == 150
    assert last["held_out_loss"] < last["unigram_loss"] - 1.3
    assert (tmp_path / "run/loss.png").read_bytes().startswith(b"\x89PNG")

    text = "Blue whales [MASK] deep ."
    best = transformers.pipeline("fill-mask", "run", device="cpu")(text)[0]
    assert best["token_str"] == "swim"
    assert fusedml("fill-mask", "run", text).stdout.startswith(f"swim {best['score']:.1%}")
    pair = transformers.AutoTokenizer.from_pretrained("run")("red", "foxes")
    assert pair["token_type_ids"] == [0, 0, 0, 1, 1]
    assert_one_line_error(fusedml("fill-mask", "run", "nothing hidden"), "no [MASK]")
    assert_one_line_error(
        fusedml("fill-mask", "run", "[MASK] " * 15), "17 tokens, and the model was trained on at most 16"
    )

    assert fusedml("pretrain", "corpus.txt", "--out", "again", "--tokenizer", "run", *SMALL).exit_code == 0
    assert (tmp_path / "again/tokenizer.json").read_text() == (tmp_path / "run/tokenizer.json").read_text()


def test_a_few_steps_on_the_kernels(tmp_path, launches):
    (tmp_path / "corpus.txt").write_text(story(8))
    for backend in ("reference", "triton"):
        assert not launches
        arguments = ["--backend", backend, "--vocab-size", 70, *SMALL]
        assert fusedml("pretrain", "corpus.txt", "--out", backend, *arguments).exit_code == 0
    assert launches.count("optimizer_step") >= 4
    [ours], [expected] = metrics(tmp_path / "triton"), metrics(tmp_path / "reference")
    for name in ("loss", "held_out_loss"):
        assert ours[name] == pytest.approx(expected[name], rel=2e-2 if ON_GPU else 1e-4)


def test_the_same_seed_gives_the_same_model(tmp_path):
    runs = {"a": [], "b": [], "seed": ["--seed", 1], "init": ["--init", "standard"], "drop": ["--dropout", 0.1]}
    for out, arguments in runs.items():
        assert fusedml("pretrain", "corpus.txt", "--out", out, *SMALL, *arguments).exit_code == 0
    weights = [(tmp_path / out / "model.safetensors").read_bytes() for out in runs]
    assert weights[0] == weights[1]
    assert len(set(weights)) == 4


@pytest.mark.parametrize(
    "text", ["Hello there.", "a b " * 475 + f"{'z' * 120} " * 60], ids=["a sentence", "ends in [UNK]"]
)
def test_a_text_with_nothing_to_hold_out_trains(text, tmp_path):
    (tmp_path / "corpus.txt").write_text(text)
    result = fusedml("pretrain", "corpus.txt", "--out", "run", *SMALL)
    assert result.exit_code == 0
    assert "losses are on the training text" in result.stdout
    assert "[MASK]: 0.000" not in result.stdout


def test_no_path_trains_on_the_python_documentation(tmp_path, monkeypatch):
    # One package stands in for the standard library, which takes seconds to parse.
    monkeypatch.setattr(sysconfig, "get_path", lambda name: Path(json.__file__).parent)
    assert fusedml("pretrain", "--out", "run", *SMALL, "--batch-tokens", 512).exit_code == 0
    assert {"exception", "json"} <= json.loads((tmp_path / "run/tokenizer.json").read_text())["model"]["vocab"].keys()


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"", ["bad.txt"], "bad.txt holds no text"),
        (b" \n\n", ["corpus.txt", "bad.txt"], "bad.txt holds no text"),
        (b"fine\ncaf\xe9\n", ["bad.txt"], "bad.txt, line 2, is not UTF-8"),
        ("text".encode("utf-16-le"), ["bad.txt"], "bad.txt, line 1, is not UTF-8"),
        (b"\x01\x02", ["bad.txt"], "only characters that the tokenizer drops"),
        (b"", ["\x1b[2J[b]gone.txt"], r"\x1b[2J[b]gone.txt does not exist"),
        (b"a" * 200, ["bad.txt"], "every token of the text is [UNK]: put spaces in words of over 100"),
        (b"", [".", "--out", "."], "is the corpus's own folder"),
        (b"", ["corpus.txt", "--encoding", "klingon"], "--encoding klingon is not a text encoding"),
        (b"", ["corpus.txt", "--encoding", "utf-16"], "corpus.txt, line 1, is not UTF-16 text"),
        (b"", ["corpus.txt", "--init-from", "."], "--preset is for a new model"),
        (b"", ["corpus.txt", "--precision", "int8"], "--precision must be one of float32"),
        (b"", ["corpus.txt", "--objective", "nsp"], "--objective must be one of mlm"),
        (b"", ["corpus.txt", "--max-minutes", 0], "--max-minutes must be a positive number"),
        (b"{}", ["corpus.txt", "--tokenizer", "bad.txt"], "bad.txt is not a tokenizer.json"),
        (b"", ["corpus.txt", "--tokenizer", "bad.txt", "--vocab-size", 99], "--tokenizer brings its own"),
        (b"", ["corpus.txt", "--out", "bad.txt/run"], "bad.txt is a file"),
        (b"", ["corpus.txt", "--steps", 0], "--steps must be from 1"),
        (b"", ["corpus.txt", "--seq-len", 2], "--seq-len must be from 3"),
        (b"", ["corpus.txt", "--seq-len", 33], "--batch-tokens 32 cannot hold one --seq-len of 33"),
        (b"", ["corpus.txt", "--vocab-size", 5], "--vocab-size must be from 16"),
        (b"", ["corpus.txt", "--preset", "base", "--batch-tokens", 2**24], "needs at least"),
        (b"", ["corpus.txt", "--preset", "huge"], "--preset must be one of tiny, mini"),
        (b"", ["corpus.txt", "--lr", "nan"], "--lr must be a positive number"),
        (b"", ["corpus.txt", "--backend", "cuda"], "backend must be 'triton' or 'reference'"),
        (b"", ["corpus.txt", "--lr", 1e30], "the loss became NaN or infinite by step 2"),
    ],
)
def test_a_fault_gets_one_line_and_leaves_the_disk_alone(content, arguments, message, tmp_path):
    (tmp_path / "bad.txt").write_bytes(content)
    before = files(tmp_path)
    assert_one_line_error(fusedml("pretrain", "--out", "run", *SMALL, *arguments), message)
    assert files(tmp_path) == before


def test_next_sentence_prediction_learns_and_transformers_loads_it(tmp_path):
    topics = [f"{phrase} . " * 12 for phrase in PHRASES]
    (tmp_path / "corpus.txt").write_text("\n\n".join(topics * 30))
    flags = ["--objective", "mlm+nsp", "--whole-word-masking", "--steps", 700, "--batch-tokens", 384, "--lr", 1e-3]
    assert fusedml("pretrain", "corpus.txt", "--out", "run", *SMALL, *flags).exit_code == 0
    assert metrics(tmp_path / "run")[-1]["next_sentence_loss"] < 0.62

    model, loading = transformers.BertForPreTraining.from_pretrained("run", output_loading_info=True)
    assert not loading["missing_keys"]
    pairs = transformers.AutoTokenizer.from_pretrained("run")(
        ["red foxes jump high ."] * 2, ["red foxes jump high .", "old owls watch quietly ."], return_tensors="pt"
    )
    follows, from_elsewhere = model(**pairs).seq_relationship_logits.softmax(1)[:, 0]
    assert follows > from_elsewhere + 0.1


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "BertModel", "BertForSequenceClassification"])
def test_continuing_from_any_checkpoint(kind, tmp_path):
    assert fusedml("pretrain", "corpus.txt", "--out", "first", *SMALL).exit_code == 0
    source = getattr(transformers, kind).from_pretrained("first")
    source.save_pretrained("first")
    result = fusedml("pretrain", "corpus.txt", "--out", "run", "--init-from", "first", *SMALL[2:], "--lr", 1e-9)
    assert ("has no cls.predictions" in result.stdout) == (kind != "BertForMaskedLM")
    trained = transformers.BertForMaskedLM.from_pretrained("run")
    torch.testing.assert_close(trained.bert.encoder.state_dict(), source.base_model.encoder.state_dict())


def test_a_checkpoint_is_not_continued_with_other_token_numbers():
    for name, size in (("first", 100), ("other", 40)):
        assert fusedml("pretrain", "corpus.txt", "--out", name, *SMALL, "--vocab-size", size).exit_code == 0
    result = fusedml(
        "pretrain", "corpus.txt", "--out", "run", "--init-from", "first", "--tokenizer", "other", *SMALL[2:]
    )
    assert_one_line_error(result, "numbers its tokens otherwise than first")


def test_a_tokenizer_that_does_not_cover_the_text_is_reported_before_training(tmp_path):
    assert fusedml("pretrain", "corpus.txt", "--out", "first", *SMALL).exit_code == 0
    (tmp_path / "greek.txt").write_text("red \u03b1\u03b2 " * 50)
    output = fusedml("pretrain", "greek.txt", "--out", "run", "--tokenizer", "first", *SMALL).stdout
    assert output.index("50% of the tokens are [UNK]; its tokenizer does not cover") < output.index("Training BERT")


def test_running_out_of_memory_names_the_flag(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "fusedml.training.trainer.Trainer.step", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    )
    assert_one_line_error(fusedml("pretrain", "corpus.txt", "--out", "run", *SMALL), "lower --batch-tokens")
    assert not files(tmp_path / "run")


def test_an_earlier_run_is_never_overwritten(tmp_path):
    assert fusedml("pretrain", "corpus.txt", "--out", "run", *SMALL).exit_code == 0
    before = files(tmp_path)
    for out in ("run", "new/../run"):
        assert_one_line_error(fusedml("pretrain", "corpus.txt", "--out", out, *SMALL), "already holds a run")
    assert files(tmp_path) == before


def test_fill_mask_names_a_missing_folder(tmp_path):
    assert_one_line_error(fusedml("fill-mask", tmp_path / "gone", "[MASK]"), "gone is not a folder")


def test_a_causal_model_learns_and_transformers_generates_with_it(tmp_path):
    flags = ["--objective", "causal", "--steps", 80, "--batch-tokens", 256]
    assert fusedml("pretrain", "corpus.txt", "--out", "run", *SMALL, *flags).exit_code == 0
    last = metrics(tmp_path / "run")[-1]
    assert last["held_out_loss"] < last["unigram_loss"] - 1.5
    [written] = transformers.pipeline("text-generation", "run", device="cpu")("blue", max_new_tokens=3, do_sample=False)
    assert written["generated_text"].split() == ["blue", "whales", "swim", "deep"]
    assert (
        fusedml("pretrain", "corpus.txt", "--out", "more", "--init-from", "run", *SMALL[2:], *flags[:2]).exit_code == 0
    )
