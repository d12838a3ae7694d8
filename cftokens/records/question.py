"""What a client of the server asks for. An episode stores one for each call."""

from dataclasses import dataclass, field
from typing import Any

from cftokens.base.serialization import SPARSE
from cftokens.text.prompt import Prompt


@dataclass(frozen=True)
class Question:
    """All that a client says about one text, apart from its seed."""

    #: It holds the tools that the model may call.
    prompt: Prompt
    #: Keywords of `Settings`.
    options: dict[str, Any]
    must_call_tool: bool = False
    may_call_several: bool = True
    reasoning_effort: str | None = None
    #: If log-probabilities are wanted: for how many of the likeliest tokens, beside the one that was written.
    top_logprobs: int | None = None
    verbosity: str | None = field(default=None, metadata=SPARSE)
