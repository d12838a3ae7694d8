"""The keyword options of the public functions, for type checkers. None stands for an option's default.

Each option is declared, explained and checked in an `Options` class. tests/api/test_types.py holds these in step.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from cftokens.base.files import PathLike
from cftokens.options.program import Command
from cftokens.text.prompt import PromptLike, Tools

#: A dict, the path of a file, or a pydantic class.
Schema = Mapping[str, Any] | PathLike | type


class LoadKeywords(TypedDict, total=False):
    device: str | None
    vocab_dir: PathLike | None
    cache_dir: PathLike | None
    trust_remote_code: bool | None
    int8_threshold: float | None
    backend_options: Mapping[str, Any] | None
    api_key_env: Mapping[str, str] | Sequence[str] | None
    quantize: int | None
    dtype: str | None
    steer: PathLike | None


class NoiseKeywords(LoadKeywords, total=False):
    """All that picking one token needs."""

    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    coupling: str | None


class GenerateKeywords(NoiseKeywords, total=False):
    """`system` and `raw` are left out, since most functions name them."""

    repetition_penalty: float | None
    presence_penalty: float | None
    max_new_tokens: int | None
    top_logprobs: int | None
    stop: str | Sequence[str] | None
    decoder: str | None
    #: A name, or a model in any of its forms.
    draft: Any
    lookahead: int | str | None
    accept: str | None
    alpha: float | None
    block_size: int | None
    mcmc_steps: int | None
    token_metric: str | None
    schema: Schema | None
    pattern: str | None
    one_of: str | Sequence[str] | None
    prefill: str | None
    tools: Tools | None
    chat_options: Mapping[str, Any] | None


class RawKeywords(GenerateKeywords, total=False):
    raw: bool | None


class ChatKeywords(RawKeywords, total=False):
    system: str | None


class SecondTextKeywords(TypedDict, total=False):
    to_system: str | None
    to_prefill: str | None
    to_tools: Tools | None
    to_chat_options: Mapping[str, Any] | None
    to_seed: int | None
    to_temperature: float | None
    to_top_k: int | None
    to_top_p: float | None
    to_min_p: float | None
    to_repetition_penalty: float | None
    to_presence_penalty: float | None
    to_decoder: str | None
    to_draft: Any
    to_steer: PathLike | None
    to_schema: Schema | None
    to_pattern: str | None
    to_one_of: str | Sequence[str] | None


class CounterfactualKeywords(GenerateKeywords, SecondTextKeywords, total=False):
    to_prompt: PromptLike | None
    whole_word: bool | None
    regex: bool | None
    replace_token: tuple[int, int] | str | None


class LimitKeywords(TypedDict, total=False):
    """What bounds a program's episode."""

    max_calls: int | None
    program_timeout: float | None
    in_place: bool | None
    upstream: str | None


class RecordKeywords(ChatKeywords, LimitKeywords, total=False):
    pass


class RerunKeywords(CounterfactualKeywords, LimitKeywords, total=False):
    from_call: int | None
    only_call: int | None
    replace_input: tuple[str, str] | None


class ExplainKeywords(LoadKeywords, LimitKeywords, total=False):
    jobs: int | None


class FileKeywords(TypedDict, total=False):
    limit: int | None
    prompt_column: str | None
    template: str | None
    id_column: str | None
    answer_column: str | None
    choices_column: str | None
    columns: str | Sequence[str] | None
    shots: int | None
    shots_from: PathLike | Iterable[Any] | None


class PromptFileKeywords(ChatKeywords, FileKeywords, total=False):
    pass


class RunKeywords(PromptFileKeywords, LimitKeywords, total=False):
    program: Command | None
    jobs: int | None


class SecondArmKeywords(SecondTextKeywords, total=False):
    to_program: Command | None
    to_template: str | None
    to_shots: int | None


class GateKeywords(TypedDict, total=False):
    max_drop: float | None
    max_kl: float | None
    fixed_prompts: bool | None
    sequential: bool | None
    margin: float | None
    score_range: tuple[float, float] | None
    cluster: str | None


class CompareKeywords(FileKeywords, total=False):
    max_drop: float | None
    fixed_prompts: bool | None
    score_range: tuple[float, float] | None
    cluster: str | None
    score_column: str | None
    by: str | None
    markdown: PathLike | None


class EvaluateKeywords(RunKeywords, SecondArmKeywords, GateKeywords, total=False):
    pass
