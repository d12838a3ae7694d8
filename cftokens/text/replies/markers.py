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

#: What opens and closes a list of calls.
CALL_SECTIONS = {
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",  # DeepSeek V3, V3.1 and R1
    "<｜DSML｜function_calls>": "</｜DSML｜function_calls>",  # DeepSeek V3.2
    "<｜DSML｜tool_calls>": "</｜DSML｜tool_calls>",  # DeepSeek V4
    "<｜DSML｜ calls>": "</｜DSML｜ calls>",  # DeepSeek V4.1
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",  # Kimi K2
    "<function_calls>": "</function_calls>",  # OLMo 3
}
CALL_OPENERS = (
    "<tool_call>",
    "<function=",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "<|tool_call>",
    "<|tool_call_start|>",
    CHANNEL,
    *CALL_SECTIONS,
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
        *CALL_SECTIONS,
        *CALL_SECTIONS.values(),
        *("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "｜DSML｜"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        "<|python_tag|>",
        *("<|tool_call_start|>", "<|tool_call_end|>"),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        *("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        *(CHANNEL, MESSAGE, "<|start|>", "<|end|>", "<|constrain|>"),
    )
)
