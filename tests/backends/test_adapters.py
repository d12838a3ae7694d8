"""An adapter is applied whole, or it is refused."""

from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import toys
import transformers

import cftokens
from cftokens.engine.teacher_forcing import scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS = "adapter/adapter_model.safetensors"


def trained(added=(), tied=False, padding=0, **options):
    """An adapter on a bf16 base, saved in `adapter`, as PEFT holds it."""
    network, tokenizer = toys.tiny(tie_word_embeddings=tied, vocab_size=340 + padding)
    base = Path(toys.saved((network.bfloat16(), tokenizer), "base")).resolve()
    network = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if added:
        tokenizer.add_tokens(list(added))
        network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(init_lora_weights=False, **{"target_modules": ["q_proj", "v_proj"]} | options)
    adapted = peft.get_peft_model(network, config).eval()
    toys.saved((adapted, tokenizer), "adapter")
    return adapted, tokenizer


def rewrite(change):
    weights = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(WEIGHTS).items()}
    safetensors.torch.save_file(change(weights), WEIGHTS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tied": True},
        {"padding": 20},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [340, 341]},
    ],
    ids=str,
)
def test_an_adapter_that_added_tokens_gives_the_logits_of_peft(options):
    adapted, tokenizer = trained(added=["<sheep>", "<ferry>"], **options)
    prompt = tokenizer.encode("Count the <sheep> on the <ferry>")
    model = cftokens.load("./adapter", device="cpu")
    with torch.inference_mode():
        (ours,) = scan(model, prompt, [5])
        theirs = adapted(input_ids=torch.tensor([prompt])).logits[0, -1]
    assert max(prompt) == len(tokenizer) - 1
    assert torch.allclose(ours, theirs, atol=1e-4)


def test_added_tokens_without_their_output_rows_are_refused():
    trained(added=["<sheep>"])
    rewrite(lambda weights: {key: tensor for key, tensor in weights.items() if "lm_head" not in key})
    with pytest.raises(cftokens.InputError, match="save_embedding_layers"):
        cftokens.load("./adapter")


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {key.replace(".layers.", ".language_model.layers."): one for key, one in weights.items()},
        lambda weights: {key: one for key, one in weights.items() if "layers.1" not in key},
        lambda weights: weights | {"base_model.model.model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(8, 64)},
    ],
    ids=["renamed", "missing", "left over"],
)
def test_an_adapter_whose_keys_do_not_fit_is_refused(change):
    trained()
    rewrite(change)
    with pytest.raises(cftokens.InputError, match=r"does not fit its base model.*layers"):
        cftokens.load("./adapter")


def test_weights_for_images_are_not_missed():
    adapted, tokenizer = trained()
    rewrite(lambda weights: weights | {"base_model.model.vision_tower.q_proj.lora_A.weight": torch.ones(8, 64)})
    ours = cftokens.generate("Hi", "./adapter", max_new_tokens=6)
    assert ours.token_ids == cftokens.generate("Hi", adapted, tokenizer, max_new_tokens=6).token_ids
