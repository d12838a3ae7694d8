"""A steered model against its base. With the noise held fixed, every difference is the steering's doing.

It writes gloomy.safetensors, which any command takes as --steer.
"""

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cftokens

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
LAYER = 15


@torch.no_grad()
def activation(text: str) -> torch.Tensor:
    hidden = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
    return hidden[LAYER + 1][0, 1:].mean(0)  # the first position holds a spike that says nothing


direction = activation("It was dark, sad, cold and lonely.") - activation("It was bright, happy, warm and friendly.")
safetensors.torch.save_file({f"direction.{LAYER}": direction}, "gloomy.safetensors")

base = cftokens.generate("Describe a morning in a village.", NAME, max_new_tokens=40)
print(f"base: {base.text}")
for scale in (0.2, 0.8):
    steered = cftokens.counterfactual(base, steer=f"gloomy.safetensors:{scale}")
    print(f"\nscale {scale}, parting at character {steered.first_divergence}: {steered.counterfactual.text}")
