import gzip
import re
import runpy
import struct

import pytest
import torch

import fusedml
from tests.support.processes import ROOT
from tests.support.stock import letter_tokenizer, stock_model


def run_example(name, *arguments):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](*arguments)


@pytest.fixture
def model_folder(tmp_path):
    stock_model("BertForSequenceClassification").save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


def test_patch_classifier(model_folder, capsys):
    run_example("patch_classifier", model_folder)
    output = capsys.readouterr().out
    assert "2 x BertLayer: projections" in output
    assert float(output.split()[-1]) < 1e-4


def test_embed_sentences(model_folder, capsys):
    run_example("embed_sentences", model_folder)
    assert len(re.findall(r"similarity +-?[01]\.\d\d", capsys.readouterr().out)) == 3


def test_reverse_digits(capsys):
    run_example("reverse_digits")
    assert int(re.search(r"(\d+)%", capsys.readouterr().out)[1]) >= 95


def test_fashion_mnist(tmp_path, capsys):
    for part, count in (("train", 600), ("t10k", 50)):
        labels = torch.arange(count) % 4
        images = 40 * torch.rand(count, 8, 8) + 200 * (torch.arange(8) // 2 == labels[:, None, None])
        for name, values in ((f"{part}-images-idx3-ubyte.gz", images), (f"{part}-labels-idx1-ubyte", labels)):
            content = (
                struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
                + values.byte().numpy().tobytes()
            )
            (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    run_example("fashion_mnist", tmp_path, 6, tmp_path / "plot.png")
    assert "test accuracy 100.0%" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("backend", "epochs", "copies"), [("reference", 30, 8), ("triton", 2, 1)])
def test_the_lstm_examples(backend, epochs, copies, tmp_path, capsys, launches):
    table, conll = tmp_path / "texts.csv", tmp_path / "names.conll"
    table.write_text("Text,kind\n" + "red fox,land\nblue whale,sea\nwhale,sea\n" * copies)
    conll.write_text("-DOCSTART- O\n\n" + "Ada\tB-person\nKing\tI-person\nsang\tO\n\t\nin O\nRome B-place\n\n" * copies)
    with fusedml.use_backend(backend):
        run_example("classify_text", table, table, "kind", epochs)
        run_example("tag_entities", conll, conll, epochs)
    output = capsys.readouterr().out
    if backend == "triton":
        assert [launches.count(name) for name in ("recurrence_backward", "crf_backward", "viterbi")] == [4, 2, 2]
    else:
        assert re.findall(r"epoch 30/30 .* (\S+)%", output) == ["100.0", "100.0"]


def test_translate_dates(tmp_path, capsys):
    run_example("translate_dates", 2, 640, tmp_path / "map.png")
    losses = list(map(float, re.findall(r"training loss (\S+)", capsys.readouterr().out)))
    assert losses[1] < 0.8 * losses[0]
    assert losses[3] < 0.8 * losses[2]
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
