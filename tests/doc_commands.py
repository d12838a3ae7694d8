"""Runs the commands of a page of the docs, from top to bottom, in this process and on tiny models.

Commands are the lines of a block fenced with ``` or ```sh, and the lines after `$ ` in one fenced with ```console.
These run: `cftokens ...`, `python scripts/NAME.py > FILE`, `python - <<'EOF'` and `cat > FILE <<'EOF'`.
A page's ```python blocks run too, one after the other in one namespace.

A comment on the line above a block changes what is done with it:

    <!-- not run: the reason -->   its commands are only parsed, and its Python is only compiled
    <!-- file: NAME -->            it is written to that file, whatever its language

A command is only parsed, too, if it waits until Ctrl-C, names a GGUF file, vLLM or a URL, needs a launcher or a shell's
variable, or reads what such a command would have written. Fence a synopsis with ```text.
"""

import contextlib
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import programs
import pytest
import typer
from servers import serving

import cftokens
from cftokens.base import home
from cftokens.cli import app, main
from cftokens.cli.options import spread_models
from cftokens.options import names

ROOT = Path(__file__).parents[1]
#: Files that stand for the reader's own. A page that names one, and has not made it, gets a copy.
STAND_INS = ROOT / "tests/fixtures/docs"
_STAND_IN_RUNS = ("run.jsonl", "other.jsonl", "a.jsonl", "b.jsonl", "c.jsonl")

_BLOCK = re.compile(r"^(?:<!-- ([^\n]*?) -->\n+)?( *)```(\w*)\n(.*?)^\2```$", re.DOTALL | re.MULTILINE)
_LINE = re.compile(r"^([^\n]+?) <<'EOF'\n(.*?)^EOF$|^([^\n]+)$", re.DOTALL | re.MULTILINE)
_COMMANDS = typer.main.get_command(app).commands
_PYTHON_BLOCK = "a block of Python"
_WAITING = ("serve", "explore")
_MODEL_FLAGS = ("--model", "--from", "--to", "--draft", "--judge")
_OUTPUT_FLAGS = ("-o", "--output", "--html", "--markdown", "--log")
_OTHER_ENGINE = re.compile(r":vllm|\.gguf|-GGUF|^https?://")
_LIMITS = {"--max-new-tokens": 6, "--samples": 2, "--limit": 4, "--budget": 40, "--block-size": 3, "--mcmc-steps": 1}


@dataclass(frozen=True)
class Command:
    words: list[str]
    #: What follows <<'EOF'.
    input: str = ""
    #: What follows >.
    output: str | None = None
    runs: bool = True


def commands_of(page):
    for comment, indent, language, body in _BLOCK.findall(page):
        body = re.sub(rf"(?m)^{indent}", "", body)
        if comment.startswith("file: "):
            yield Command(["cat"], body, comment.removeprefix("file: "))
        elif language == "python":
            yield Command([_PYTHON_BLOCK], body, runs=not comment.startswith("not run: "))
        elif language in ("", "sh", "bash", "console"):
            for opening, input, line in _LINE.findall(re.sub(r"\\\n *", "", body)):
                line = opening or line
                if language != "console" or line.startswith("$ "):
                    yield from _split(line.removeprefix("$ "), input, runs=not comment.startswith("not run: "))


def _split(line, input, runs):
    """The commands that `&&`, `|` and `;` join."""
    if not re.search(r"\bcftokens |^(cat|python3?) ", line):
        return
    words = []
    for word in [*shlex.split(re.sub(r"\s+# .*", "", line)), ";"]:
        if word not in ("&&", "||", "|", ";", "&"):
            words.append(word)
        elif ">" in words:
            yield Command(words[: words.index(">")], input, words[words.index(">") + 1], runs)
            words = []
        elif words:
            yield Command(words, input, None, runs)
            words = []


def follow(page, models, *, stand_ins=True, flags=(), other_engines=False):
    """The first of `models` stands for smol, and the last for any other. Returns how many commands and blocks ran."""
    ran, never_written, variables = 0, set(), {}
    with pytest.MonkeyPatch.context() as patch:
        for alias in (*names.ALIASES, *names.DEFAULT_MODELS):
            patch.setitem(names.ALIASES, alias, models[0] if alias == names.DEFAULT_MODEL else models[-1])
        for command in commands_of(page):
            if command.words == [_PYTHON_BLOCK]:
                ran += _run_python(command, variables, models)
                continue
            arguments = _arguments(command.words)
            if arguments is None and command.runs:
                _prepare(command, models[-1], patch)
            if arguments is None or arguments[0].startswith("--") or "--help" in arguments:
                continue
            _parse(arguments)
            inputs = set(arguments) - set(_outputs(arguments))
            if not _can_run(command, arguments, other_engines) or inputs & never_written:
                never_written.update(output for output in _outputs(arguments) if not Path(output).exists())
                continue
            never_written -= set(_outputs(arguments))
            for name in _model_names(arguments):
                name = re.split("[:@]", name)[0]
                if name not in (*names.ALIASES, "lookup", "ngram") and not Path(name).exists():
                    patch.setitem(names.ALIASES, name, models[-1])
            if stand_ins:
                _provide(arguments, models)
            _run([*_smaller(arguments), *flags], command)
            ran += 1
    return ran


def _run_python(command, variables, models):
    source = re.sub(r"(HuggingFaceTB|Qwen)/[\w.-]+", models[-1], command.input)
    if '["python", "agent.py"]' in source:  # a random model calls no tool, so the example would make only one call
        source = source.replace('["python", "agent.py"]', repr(programs.program(programs.CONVERSATION)))
    code = compile(source, "a block of the docs", "exec")
    if not command.runs:
        return 0
    _provide(re.findall(r'"([\w.]+)"', source.replace('output="', "")), models)
    with contextlib.ExitStack() as stack:
        if "openai.OpenAI(" in source:
            client = stack.enter_context(serving(models[0]))
            code = source.replace("http://127.0.0.1:8000/v1", str(client.base_url))
        exec(code, variables)
    return 1


def _can_run(command, arguments, other_engines):
    if not other_engines and any(map(_OTHER_ENGINE.search, _model_names(arguments))):
        return False
    is_in_a_launcher = "-m" in command.words or any(re.search(r"\$[A-Z{]", word) for word in arguments)
    return command.runs and arguments[0] not in _WAITING and not is_in_a_launcher


def _arguments(words):
    """What follows `cftokens`, if this is that command, also behind a launcher's -m or a variable's value."""
    for at, word in enumerate(words[:-1]):
        if word == "cftokens" and (at == 0 or words[at - 1] == "-m" or re.match(r"[A-Z_]+=", words[at - 1])):
            return words[at + 1 :]
    return None


def _prepare(command, model, patch):
    program, *rest = command.words
    if program == "cat" and command.output:
        Path(command.output).write_text(command.input, encoding="utf-8")
    elif program.startswith("python") and rest == ["-"]:
        exec(re.sub(r"HuggingFaceTB/[\w.-]+", model, command.input), {})
    elif program.startswith("python") and command.output and rest[0].startswith("scripts/"):
        with Path(command.output).open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            patch.setattr(sys, "argv", rest)
            runpy.run_path(str(ROOT / rest[0]), run_name="__main__")


def _parse(arguments):
    """An unknown command or option, or a value of the wrong type, raises an error."""
    name, *rest = spread_models(arguments)
    _COMMANDS[name].make_context(name, rest)


def _model_names(arguments):
    spread = spread_models(arguments)
    listed = [word.removeprefix("--models=") for word in spread if word.startswith("--models=")]
    return listed + [spread[at + 1] for at, word in enumerate(spread) if word in _MODEL_FLAGS]


def _provide(arguments, models):
    outputs = _outputs(arguments)
    named = {part for word in arguments for part in re.split(r"[\s#:]", word) if part not in outputs}
    for file in STAND_INS.iterdir():
        if file.name in named and not Path(file.name).exists():
            shutil.copy(file, file.name)
    for name in named.intersection(_STAND_IN_RUNS):
        if not Path(name).exists():
            cftokens.run(STAND_INS / "prompts.jsonl", models[0], output=name, samples=1, max_new_tokens=6)
    if "last" in named and not home.newest():
        cftokens.generate("Tell me a story.", models[0], max_new_tokens=6).save(home.new_path())


def _outputs(arguments):
    return [arguments[at + 1] for at, word in enumerate(arguments) if word in _OUTPUT_FLAGS]


def _smaller(arguments):
    """The command with few tokens and rows, and with what a random model of two layers cannot do left out."""
    line = shlex.join(arguments)
    line = re.sub(r"\b\d{8}-\d[\w-]*", "last", line)  # a trace's id
    line = re.sub(r"keep=[\d+-]+", "keep=0", line)
    line = re.sub(r"(pass[@^]|maj@)\d+", r"\g<1>2", line)
    words = shlex.split(line)

    if "--replace" in words:  # a random model writes no words, so an edit takes any character
        at = words.index("--replace")
        words[at : at + 3] = ["--replace", "(?s).", "x", "--regex"]
        words = [word for word in words if word != "--whole-word"]
    agent = shlex.join([sys.executable, str(ROOT / "examples/agent.py")])  # it needs no framework
    words = [agent if re.fullmatch(r"python \S*agent.py", word) else word for word in words]
    words = [str(ROOT / word) if word.startswith("examples/") else word for word in words]
    if "--hold-until" in words:
        at = words.index("--hold-until")
        del words[at : at + 2]

    for flag, limit in _LIMITS.items():
        if flag in words:
            at = words.index(flag) + 1
            words[at] = str(min(int(words[at]), limit))
    accepted = {flag for option in _COMMANDS[words[0]].params for flag in option.opts}
    needed = {"run": ("--samples", "--limit"), "eval": ("--samples", "--limit"), "locate": ("--limit",)}
    for flag in ("--max-new-tokens", *needed.get(words[0], ())):
        if flag in accepted and flag not in words and "--trace" not in words:
            words += [flag, str(_LIMITS[flag])]
    return words


def _run(arguments, command):
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    # Random models fail gates and audits, and those exit with 3.
    assert exit_.value.code in (0, 3), f"{shlex.join(command.words)} failed. It was run as: {shlex.join(arguments)}"
    if "--dry-run" not in arguments:
        assert all(Path(output).exists() for output in _outputs(arguments)), shlex.join(command.words)
