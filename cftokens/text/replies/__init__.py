"""The one parser of a model's output, which splits it into thinking, content and tool calls.

The texts here have their markers spelled out, special tokens too.

It knows a family by the markers in the text. transformers' `parse_response` needs a template for each model, which
stored traces and GGUF files lack. It also raises on a call that is cut off or malformed, which here must stay as text.
"""

from cftokens.text.replies.calls import SplitReply, ToolCall, call_id, call_opening, looks_like_call, split_calls
from cftokens.text.replies.markers import CLOSERS, FINAL_HEADER, MARKERS, OPENERS, THOUGHT_MARKERS
from cftokens.text.replies.stream import Stream, Thought
from cftokens.text.replies.thinking import Parsed, opening_of, parse, prefilled_reply, reply_start

__all__ = [
    "CLOSERS",
    "FINAL_HEADER",
    "MARKERS",
    "OPENERS",
    "THOUGHT_MARKERS",
    "Parsed",
    "SplitReply",
    "Stream",
    "Thought",
    "ToolCall",
    "call_id",
    "call_opening",
    "looks_like_call",
    "opening_of",
    "parse",
    "prefilled_reply",
    "reply_start",
    "split_calls",
]
