"""A prompt that the model is to continue should end where a token would end."""

import re

from cftokens.base.errors import warn
from cftokens.text.table import TokenTable

_TAIL = 200  # characters


def warn_of_split_token(table: TokenTable, text: str, what: str) -> None:
    """A space usually shares a token with the next word, and a line break with the next line's indentation.

    A model has rarely seen such a token cut in two, and so goes on badly from its first half.
    """
    tail = text[-_TAIL:]
    if not tail.strip() or not tail[-1].isspace():
        return
    alone = table.tokenizer.encode(tail, add_special_tokens=False)
    continued = table.tokenizer.encode(tail + _likely_continuation(tail), add_special_tokens=False)
    if continued[: len(alone)] != alone:
        ending = "a line break" if tail[-1] in "\r\n" else "a space"
        warn(
            f"{what} ends in {ending}, which this model usually reads as one token with what follows."
            " That can make its text much worse. Remove the whitespace from the end."
        )


def _likely_continuation(tail: str) -> str:
    if not tail.endswith("\n"):
        return "the"
    last_line = tail.rstrip().rpartition("\n")[2]
    indentation = last_line[: len(last_line) - len(last_line.lstrip())]
    opens_block = re.search(r"\)\s*(->.*)?[:{]$", last_line)
    return f"{indentation}    return" if opens_block else f"{indentation}return"
