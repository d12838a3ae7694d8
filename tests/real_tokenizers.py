"""The tokenizers of Llama 3 and Mistral, from their makers' packages."""

import functools
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
    "<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>\n\n"
)
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant roles are supported') }}{% endif %}{% endfor %}"
)


@functools.cache
def llama():
    path = metadata.distribution("llama-models").locate_file("llama_models/llama3/tokenizer.model")
    special = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    backend = TikTokenConverter(str(path)).converted()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[0], eos_token=special[-1], chat_template=LLAMA_TEMPLATE
    )


@functools.cache
def mistral():
    path = metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, Path(folder, "tokenizer.model"))
        return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, chat_template=MISTRAL_TEMPLATE)
