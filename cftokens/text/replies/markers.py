"""What each family of models writes around its thoughts and its tool calls."""

import re
from collections.abc import Iterable

#: What opens a thought, and what closes it.
THOUGHT_MARKERS = {
    "<think>": "</think>",  # Qwen, DeepSeek and many more
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "◁think▷": "◁/think▷",  # Kimi-VL
}
#: Gemma 4 names its channel, and the name is no part of the thought.
OPENERS = ("<|channel>thought", *THOUGHT_MARKERS)
CLOSERS = tuple(THOUGHT_MARKERS.values())

# gpt-oss writes several messages in a turn. Each has a header, which names its channel and perhaps a tool.
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
MESSAGE_ENDS = ("<|end|>", "<|return|>", "<|call|>")
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"

CALL_OPENERS = (
    "<tool_call>",
    "<function=",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "<|tool_call>",
    "<|tool_call_start|>",
    CHANNEL,
)
#: Gemma 4 writes this on both sides of a string.
GEMMA_QUOTE = '<|"|>'


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))


#: In a model's own turns, these are tokens and not text.
MARKERS = any_of(
    (
        *THOUGHT_MARKERS,
        *CLOSERS,
        *("<tool_call>", "</tool_call>"),
        "<|python_tag|>",
        *("<|tool_call_start|>", "<|tool_call_end|>"),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        *("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        *(CHANNEL, MESSAGE, "<|start|>", "<|end|>", "<|constrain|>"),
    )
)
