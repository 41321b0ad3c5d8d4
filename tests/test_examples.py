import re
import runpy

import pytest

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
