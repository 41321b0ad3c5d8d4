import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch.nn.utils import prune

from fusedml import models
from tests.support.bert import twins


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM"])
@pytest.mark.parametrize("tied", [True, False])
def test_folders_go_both_ways(name, tied, tmp_path):
    _, theirs = twins(name, tie_word_embeddings=tied)
    theirs.config.note = "kept"
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    ours = getattr(models, name).from_pretrained(tmp_path / "theirs")
    assert_same_weights(ours, theirs)
    assert not ours.training
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))

    ours.save_pretrained(tmp_path / "ours")
    loaded, report = getattr(transformers, name).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert_same_weights(loaded, theirs)
    assert (loaded.config.note, loaded.config.fusedml_format) == ("kept", 1)


def test_saving_over_the_folder_that_was_loaded(tmp_path):
    model, _ = twins("BertForMaskedLM")
    model.bfloat16().save_pretrained(tmp_path)
    loaded = models.BertForMaskedLM.from_pretrained(tmp_path)
    loaded.save_pretrained(tmp_path)
    assert_same_weights(loaded, model)
    assert_same_weights(models.BertForMaskedLM.from_pretrained(tmp_path, dtype=torch.float32), model.float())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_old_names_in_an_old_file(tmp_path):
    model, _ = twins("BertForMaskedLM")
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    old = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): value
        for key, value in model.state_dict().items()
    }
    torch.save(old | {"cls.seq_relationship.bias": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    assert_same_weights(models.BertForMaskedLM.from_pretrained(tmp_path), model)
    assert_same_weights(models.BertModel.from_pretrained(tmp_path), model.bert)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "config.json").write_text("{}")
    torch.save({"weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="something other than weights"):
        models.BertModel.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def untie(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["cls.predictions.decoder.weight"] = torch.ones(41, 32)
    safetensors.torch.save_file({key: value.clone() for key, value in weights.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, fusedml_format=2), "is in format 2"),
        (lambda folder: edit_config(folder, model_type="roberta"), "model_type is 'roberta'"),
        (lambda folder: edit_config(folder, is_decoder=True), "is_decoder"),
        (lambda folder: edit_config(folder, position_embedding_type="relative_key"), "relative_key"),
        (lambda folder: edit_config(folder, hidden_act="relu"), "hidden_act"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), r"no weight bert\.encoder\.layer\.2"),
        (lambda folder: edit_config(folder, vocab_size=40), r"as \[41, 32\], but its config implies \[40, 32\]"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), r"has no model\.safetensors"),
        (lambda folder: edit_config(folder, pad_token_id=99), "pad_token_id 99"),
        (lambda folder: edit_config(folder, layer_norm_eps="1e-12"), "layer_norm_eps must be a number"),
        (untie, "tie_word_embeddings=False"),
    ],
)
def test_a_folder_that_would_give_other_answers_is_refused(damage, message, tmp_path):
    twins("BertForMaskedLM")[0].save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        models.BertForMaskedLM.from_pretrained(tmp_path)


def test_a_model_that_would_not_load_again_is_not_saved(tmp_path):
    model, _ = twins("BertForMaskedLM")
    model.load_state_dict(model.state_dict(), assign=True)  # tied by storage now, and not by identity
    model.save_pretrained(tmp_path)
    prune.l1_unstructured(model.cls.predictions.transform.dense, "weight", 0.5)
    with pytest.raises(ValueError, match=r"transform\.dense\.weight is missing"):
        model.save_pretrained(tmp_path)
    assert models.BertForMaskedLM.from_pretrained(tmp_path, dtype="bfloat16").dtype == torch.bfloat16


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    old, new = twins("BertModel")[0], twins("BertModel")[0]
    old.save_pretrained(tmp_path)

    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        new.save_pretrained(tmp_path)
    assert_same_weights(models.BertModel.from_pretrained(tmp_path), old)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.hub
@torch.no_grad()
def test_bert_base_uncased_gives_the_logits_of_transformers(launches):
    import fusedml

    name = "google-bert/bert-base-uncased"
    texts = ["The capital of France is [MASK].", "Short."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    real = batch["attention_mask"].bool()
    expected = transformers.BertForMaskedLM.from_pretrained(name)(**batch).logits[real]
    for backend, device in (("reference", "cpu"), ("triton", "cuda" if torch.cuda.is_available() else "cpu")):
        with fusedml.use_backend(backend):
            logits = models.BertForMaskedLM.from_pretrained(name).to(device)(**batch.to(device)).logits
        torch.testing.assert_close(logits.cpu()[real], expected, rtol=1e-4, atol=2e-4)
    assert launches.count("attention_forward") == 12
