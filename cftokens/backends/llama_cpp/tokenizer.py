"""A GGUF file's tokenizer and chat template, with as much of transformers' interface as a `TokenTable` uses."""

from types import SimpleNamespace
from typing import Any

import llama_cpp as c
from transformers.utils.chat_template_utils import render_jinja_template

from cftokens.backends.llama_cpp.library import Weights


class Tokenizer:
    def __init__(self, path: str) -> None:
        self._weights = weights = Weights(path, {"vocab_only": True})
        kinds = {token: c.llama_vocab_get_attr(weights.vocabulary, token) for token in range(weights.width)}
        self._ids = {
            c.llama_vocab_get_text(weights.vocabulary, token).decode(errors="replace"): token
            for token, kind in kinds.items()
            if not kind & c.LLAMA_TOKEN_ATTR_UNUSED
        }
        spellings: dict[Any, str] = {token: spelling for spelling, token in self._ids.items()}
        control = c.LLAMA_TOKEN_ATTR_CONTROL | c.LLAMA_TOKEN_ATTR_UNKNOWN
        self.all_special_ids = [token for token in spellings if kinds[token] & control]
        self.added_tokens_decoder = {token: SimpleNamespace(special=True) for token in self.all_special_ids}
        self.chat_template = weights.metadata("tokenizer.chat_template")
        self.strips_space = weights.piece(self.encode("a", add_special_tokens=False)[0]).startswith(b" ")

        named = {role: self._number(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "padding", "unknown")}
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = named.values()
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = map(spellings.get, named.values())
        # llama.cpp also guesses end tokens from their spelling. Such a one counts only if the template ends turns so.
        guessed = (token for token in self.all_special_ids if c.llama_vocab_is_eog(weights.vocabulary, token))
        self.stop_ids = [token for token in guessed if spellings[token] in (self.chat_template or "")]
        self.stop_ids += filter(None, (self._number(f"tokenizer.ggml.{role}_token_id") for role in ("eot", "eom")))

        # LongRoPE takes its frequencies from the size of the cache, which grows. So a text stays within the first set.
        architecture = weights.metadata("general.architecture") or ""
        is_long_rope = architecture.startswith(("phi", "minicpm"))
        original = is_long_rope and self._number(f"{architecture}.rope.scaling.original_context_length")
        self.context: int = original or self._number(f"{architecture}.context_length") or 2**31
        layers = self._number(f"{architecture}.block_count") or 0
        self.layers_and_width = layers, self._number(f"{architecture}.embedding_length") or 0

    def get_vocab(self) -> dict[str, int]:
        return self._ids

    def piece(self, token: str) -> bytes:
        return self._weights.piece(self._ids[token])

    def encode(
        self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False, **_: Any
    ) -> list[int]:
        return self._weights.tokenize(text.encode(), add_special_tokens, not split_special_tokens)

    def get_chat_template(self, tools: Any = None) -> str | None:
        return (tools and self._weights.metadata("tokenizer.chat_template.tool_use")) or self.chat_template

    def apply_chat_template(self, messages: list[dict[str, Any]], tokenize: bool, **options: Any) -> str:
        tokens = {name: getattr(self, name) or "" for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        return render_jinja_template([messages], **{"chat_template": self.chat_template, **tokens, **options})[0][0]

    def _number(self, key: str) -> int | None:
        value = self._weights.metadata(key) or ""
        return int(value) if value.isdecimal() else None
