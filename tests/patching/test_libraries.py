"""A patched model in the libraries that people use it with."""

import copy

import pytest
import torch
import transformers
from torch import distributed

import fusedml
from tests.support import DEVICE, ON_GPU
from tests.support.stock import batch_for, letter_tokenizer, patched_and_stock, stock_model
from tests.support.twins import CLOSE, assert_twins

CLASSIFIER = "BertForSequenceClassification"
TEXTS = ["a b c d e f", "g", "c c a"]


@pytest.fixture
def tokenizer():
    return letter_tokenizer()


@pytest.mark.parametrize(("name", "options"), [(CLASSIFIER, {}), ("BertForMaskedLM", {"loss_only": True})])
def test_trainer_with_accumulation(name, options, tmp_path):
    batches = [batch_for(name) for _ in range(4)]
    examples = [{key: value[i].cpu() for key, value in batch.items()} for batch in batches for i in range(4)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=4,
        optim="sgd",
        learning_rate=0.1,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    results = []
    for model in patched_and_stock(name, **options):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        loss = trainer.train().training_loss
        results.append((loss, trainer.predict(examples).predictions, model.state_dict()))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("order", ["patched first", "wrapped first"])
@pytest.mark.parametrize("unpad", [False, True])
def test_lora(order, unpad, launches):
    import peft

    def wrapped(model):
        torch.manual_seed(1)
        targets = ["query", "value", "intermediate.dense", "output.dense"]
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, batch = stock_model(CLASSIFIER, num_hidden_layers=1), batch_for(CLASSIFIER)
    ours = copy.deepcopy(stock)
    ours = (
        wrapped(fusedml.patch(ours, unpad=unpad))
        if order == "patched first"
        else fusedml.patch(wrapped(ours), unpad=unpad)
    )
    theirs = wrapped(stock)
    assert_twins(ours, theirs, lambda model: model(**batch))
    assert {"attention_key_gradient", "bias_activation_backward", "layer_norm_backward"} <= set(launches)
    assert "calls attention.output.dense, attention.self.query" in fusedml.explain(ours)
    with fusedml.use_backend("reference"):
        assert_twins(ours.merge_and_unload(), theirs.merge_and_unload(), lambda model: model(**batch))


@pytest.mark.parametrize("unpad", [False, True])
def test_sentence_transformers(unpad, tokenizer, tmp_path, launches):
    from sentence_transformers import SentenceTransformer

    stock_model("BertModel", num_hidden_layers=1).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path), device=DEVICE.type, local_files_only=True)
    expected = model.encode(TEXTS)
    torch.testing.assert_close(fusedml.patch(model, unpad=unpad).encode(TEXTS), expected, **CLOSE)
    assert "attention_forward" in launches


@pytest.mark.parametrize(
    ("task", "name"),
    [("text-classification", CLASSIFIER), ("fill-mask", "BertForMaskedLM"), ("ner", "BertForTokenClassification")],
)
def test_pipelines(task, name, tokenizer):
    def scores(model):
        pipeline = transformers.pipeline(task, model.eval(), tokenizer=tokenizer, device=DEVICE, batch_size=3)
        results = pipeline([f"{text} [MASK]" for text in TEXTS])
        return [
            float(each["score"]) for result in results for each in (result if isinstance(result, list) else [result])
        ]

    ours, theirs = map(scores, patched_and_stock(name, unpad=True))
    assert len(ours) >= 3
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_distributed_data_parallel(tmp_path, launches):
    ours, theirs = patched_and_stock("BertForMaskedLM", {"num_hidden_layers": 1}, loss_only=True)
    batch = batch_for("BertForMaskedLM")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(ours)
        for _ in range(2):  # the second step fails if the first left a parameter without its gradient
            assert_twins(ours, theirs, lambda model: (wrapped if model is ours else model)(**batch).loss)
    finally:
        distributed.destroy_process_group()
    assert launches.count("attention_key_gradient") == 2
