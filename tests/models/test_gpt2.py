import copy

import pytest
import torch
import transformers

from fusedml.models import GPT2Config, GPT2LMHeadModel
from tests.support import DEVICE
from tests.support.twins import CLOSE, assert_twins, perturbed

SMALL = {
    "vocab_size": 30,
    "n_positions": 24,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
IDS = torch.tensor([[5, 6, 7, 8, 9], [0, 0, 11, 12, 13]], device=DEVICE)


@pytest.fixture
def pair(tmp_path):
    theirs = perturbed(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)))
    theirs.save_pretrained(tmp_path)
    return GPT2LMHeadModel.from_pretrained(tmp_path).to(DEVICE), theirs.to(DEVICE).eval()


@pytest.mark.usefixtures("either_backend")
def test_logits_loss_and_gradients(pair):
    assert_twins(*pair, lambda model: model(IDS).logits)
    assert_twins(*pair, lambda model: model(IDS, attention_mask=IDS != 0).logits[IDS != 0])
    assert_twins(
        *(model.train() for model in pair), lambda model: model(IDS, labels=IDS.masked_fill(IDS == 7, -100)).loss
    )
    assert pair[0](IDS, labels=IDS).logits is None


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("recording", [False, True])
def test_the_cache_takes_any_number_of_tokens_at_a_time(pair, recording):
    model, cache, pieces = pair[0], None, []
    with torch.set_grad_enabled(recording):
        for ids in IDS.split([2, 1, 2], dim=1):
            logits, cache = model(ids, cache, use_cache=True, return_dict=False)
            pieces.append(logits)
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(IDS).logits, **CLOSE)


def test_a_prompt_s_cache_can_be_copied_and_continued(pair):
    model = pair[0]
    with torch.inference_mode():
        cache = model(IDS[:, :4]).past_key_values
    with torch.no_grad():
        with pytest.raises(ValueError, match="a batch of other than 1"):
            model(IDS[:1, 4:], cache)
        for each in (copy.deepcopy(cache), cache):
            torch.testing.assert_close(model(IDS[:, 4:], each).logits, model(IDS).logits[:, 4:], **CLOSE)


def test_a_hooked_block_is_called(pair):
    for model in pair:
        model.transformer.h[0].register_forward_hook(lambda module, args, output: output.flip(-1))
    assert_twins(*pair, lambda model: model(IDS).logits)


@pytest.mark.usefixtures("either_backend")
def test_greedy_text_from_padded_prompts(pair):
    ours, theirs = (
        model.generate(IDS, attention_mask=(IDS != 0).float(), max_new_tokens=6, pad_token_id=0) for model in pair
    )
    assert torch.equal(ours, theirs)


def test_any_of_several_tokens_ends_a_text(pair):
    prompt = IDS[:1, -3:]
    ends = [49, pair[0].generate(prompt, max_new_tokens=6)[0, 4].item()]
    ours, theirs = (model.generate(prompt, max_new_tokens=6, eos_token_id=ends, pad_token_id=0) for model in pair)
    assert torch.equal(ours, theirs)
    assert ours.shape[1] <= 5


def test_transformers_loads_ours(tmp_path):
    ours = GPT2LMHeadModel(GPT2Config(**SMALL)).eval()
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours(IDS.cpu()).logits, theirs(IDS.cpu()).logits, **CLOSE)


def test_mistakes(pair):
    with pytest.raises(ValueError, match="pad on the left"):
        pair[0].generate(IDS, IDS.flip(1) != 0, max_new_tokens=1)
    with pytest.raises(ValueError, match="room for 20 more in the model's 24 positions"):
        pair[0].generate(IDS)


@pytest.mark.hub
def test_distilgpt2():
    name = "distilbert/distilgpt2"
    ours, theirs = (each.from_pretrained(name) for each in (GPT2LMHeadModel, transformers.GPT2LMHeadModel))
    batch = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits, rtol=1e-4, atol=1e-3)
    assert torch.equal(ours.generate(**batch, max_new_tokens=30), theirs.generate(**batch, max_new_tokens=30))
