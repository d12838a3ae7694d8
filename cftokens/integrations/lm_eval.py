"""A model for lm-evaluation-harness. Importing this module registers it as `cftokens`.

`python -m cftokens.integrations.lm_eval` is the harness's own command, with that done.
"""

from collections import Counter
from typing import Any

import lm_eval.models  # noqa: F401  # the harness registers its own only if there are no others
import torch
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from cftokens.backends.pool import ModelLike
from cftokens.backends.protocol import Tokens
from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.integrations._harness import Harness, Sample
from cftokens.options.names import DEFAULT_MODEL
from cftokens.text.prompt import Prompt

#: Settings that we lack, each with the value at which it does nothing.
_NO_EFFECT = {"num_beams": 1, "frequency_penalty": 0, "min_tokens": 0, "min_new_tokens": 0, "skip_special_tokens": True}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")


@register_model("cftokens")
class Model(TemplateLM):
    """`run` is the file that keeps the generations. `options` are those of `generate`, and override a task's."""

    def __init__(
        self,
        model: ModelLike = DEFAULT_MODEL,
        run: PathLike | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # cuda:0 is the harness's default. `is_available` would start CUDA, which vLLM's forked workers then cannot use.
        if options.get("device") == "cuda:0" and not torch.cuda.device_count():
            del options["device"]
        self._variables = options.pop("chat_options", None) or {}
        self._harness = Harness(model, run, None if str(batch_size) == "1" else batch_size, options)
        self._model = self._harness.model
        self.tokenizer, self.backend = self._model.table.tokenizer, "seq2seq" if self._model.has_encoder else "causal"

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._model.info.vocabulary

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Tokens:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._model.table.spellings[self.prefix_token_id])
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self._variables)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """A repeat is the same request again."""
        samples, repeats = [], Counter[str]()
        for request in requests:
            (context, given), id = request.args[:2], f"{request.task_name}/{request.doc_id}"
            id += f"/{request.idx}" if request.idx else ""
            answer = request.doc.get("answer", request.doc.get("target"))
            samples.append(Sample(id, repeats[id], Prompt.of(context, raw=True), _settings(given), answer))
            repeats[id] += 1
        return [trace.text if trace.reasoning is None else trace.reply for trace in self._harness.generate(samples)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            tokens, context = self.tok_encode(request.args[0]), self._model.context
            windows = utils.get_rolling_token_windows(tokens, self.prefix_token_id, context, context_len=1)
            found = self._loglikelihood_tokens([(None, *utils.make_disjoint_window(window)) for window in windows])
            totals.append(sum(logprob for logprob, _ in found))
        return totals

    @torch.inference_mode()
    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        model, texts = self._model, []
        for _, context, tokens in requests:
            room = model.context if model.has_encoder else model.context + 1 - len(tokens)
            if room < 1:
                raise InputError(
                    f"A continuation has {len(tokens):,} tokens, more than {model.info.label} holds. Shorten it."
                )
            texts.append((context[-room:], tokens))
        totals, greedy, done = [0.0] * len(texts), [True] * len(texts), [0] * len(texts)
        for number, logits in teacher_force(model, texts, checked=False):
            tokens = model.columns.tensor(texts[number][1][done[number] :][: len(logits)])
            totals[number] += float(logits.float().log_softmax(-1).gather(1, tokens[:, None]).sum())
            greedy[number] &= bool((logits.argmax(-1) == tokens).all())
            done[number] += len(logits)
        return list(zip(totals, greedy, strict=True))


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    asked = dict(normalize_gen_kwargs(given))
    settings = {"stop": [text for text in asked.pop("until") if text], "max_new_tokens": asked.pop("max_gen_toks")}
    settings["temperature"] = 1 if asked.pop("do_sample") else 0
    settings |= {name: asked.pop(name) for name in _SAMPLING if name in asked}
    for name, value in asked.items():
        if value is not None and value != _NO_EFFECT.get(name):
            raise InputError(f"The task sets {name}={value!r}, which cftokens cannot apply. Take it out of the task.")
    return settings | {"top_k": max(settings.get("top_k") or 0, 0)}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
