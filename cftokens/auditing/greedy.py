"""The evidence against a model, from greedy texts: the steps at which a token trails the model's best."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from cftokens.auditing.evidence import ALPHA
from cftokens.auditing.texts import GivenTokens
from cftokens.backends.protocol import Model, Text, Tokens
from cftokens.engine.processors.batch import batch_for
from cftokens.text import entries

#: How far rounding to 16 bits moves two logits against each other. A token that trails by more is a stray.
ROUNDING = 0.3
#: The share of steps that may stray all the same.
_USUAL_STRAYS = 0.005
_TEXTS_AT_ONCE = 32
_LONGEST_PIECE = 256


def p_value(strays: int, tokens: int, usual_share: float = _USUAL_STRAYS) -> float:
    from scipy.special import bdtrc  # slow to import, and few commands need it

    return float(bdtrc(strays - 1, tokens, usual_share)) if strays else 1.0


def fewest_to_fail(tokens: int) -> int:
    return next(strays for strays in range(1, tokens + 2) if strays > tokens or p_value(strays, tokens) <= ALPHA)


@torch.inference_mode()
def split_as_the_model_would(model: Model, texts: Sequence[GivenTokens]) -> list[GivenTokens]:
    """At each step, the model's best token among those that fit the text. That gives a greedy text its own tokens."""
    split: list[GivenTokens] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        split += _split(model, texts[start : start + _TEXTS_AT_ONCE])
    return split


def _split(model: Model, texts: Sequence[GivenTokens]) -> list[GivenTokens]:
    left = {at: model.table.join(text.tokens) for at, text in enumerate(texts)}
    tokens: dict[int, Tokens] = {at: [] for at in left}

    def rows() -> dict[int, Text]:
        return {at: Text(texts[at].prompt_ids, tokens[at]) for at in left}

    batch = batch_for(model, texts[0].settings, rows(), dict(enumerate(text.prompt for text in texts)))
    while left:
        for at, logits in zip(list(left), batch.logits(rows()), strict=True):
            token, length = _best_that_fits(
                model, logits, left[at], has_begun=bool(model.table.join(tokens[at]).strip())
            )
            tokens[at] = [*tokens[at], token]
            left[at] = left[at][length:]
            most = min(model.room(texts[at].prompt_ids), 4 * len(texts[at].tokens) + 16)
            if not left[at] or len(tokens[at]) >= most:
                del left[at]
    return [
        replace(text, tokens=tokens[at], logprobs=None) if tokens[at] != text.tokens else text
        for at, text in enumerate(texts)
    ]


def _best_that_fits(model: Model, logits: torch.Tensor, left: bytes, has_begun: bool) -> tuple[int, int]:
    """A token, and how many bytes of the text it stands for."""
    table, best = model.table, int(logits.argmax())
    piece = table.pieces[best]
    # A text does not show a control token, and a server may trim its ends.
    if (not piece and best not in table.stop_ids) or piece.startswith(left):
        return best, len(piece)
    if not has_begun and piece and not left.startswith(piece) and left.startswith(piece.lstrip()):
        return best, len(piece.lstrip())
    lengths = range(1, min(len(left), _LONGEST_PIECE) + 1)
    fitting = [token for length in lengths for token in table.ids_of.get(entries.text(left[:length]), ())]
    fitting = [token for token in fitting if token < model.columns.width]
    if not fitting:
        return best, len(left)
    token = fitting[int(logits[fitting].argmax())]
    return token, len(table.pieces[token])
