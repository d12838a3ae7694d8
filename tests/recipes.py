"""The commands of docs/recipes.md, made small enough for tiny models."""

import re
import shlex
from pathlib import Path

import pytest

from cftokens.cli import main

_PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
SETUP, *_SECTIONS = _PAGE.split("\n## ")
RECIPES = {section.partition("\n")[0]: section for section in _SECTIONS}
_COMMAND = re.compile(r"^(?:(cat > \S+|python -) <<'EOF'\n(.*?)\nEOF|([^\n]+))$", re.DOTALL | re.MULTILINE)


def follow(recipe, folder, *flags):
    """`folder` stands for every model. A random model writes no words, so an edit takes any character."""
    for block in re.findall(r"```sh\n(.*?)```", SETUP + recipe, re.DOTALL):
        block = re.sub(r"(HuggingFaceTB/SmolLM2-135M-Instruct|smol-135m|smol)\b", folder, block)
        for opening, body, line in _COMMAND.findall(block.replace("male female --whole-word", ". x --regex")):
            if opening == "python -":
                exec(body, {})
            elif opening:
                Path(opening.split()[-1]).write_text(body + "\n")
            else:
                _, command, *rest = shlex.split(line)
                small = ["--max-new-tokens", "5", "--samples", "2"] * (command in ("run", "eval"))
                with pytest.raises(SystemExit) as done:
                    main([command, *rest, *small, *flags])
                assert done.value.code in (0, 3 * ("--max-drop" in rest)), line
                assert all(Path(rest[at + 1]).exists() for at, flag in enumerate(rest) if flag in ("-o", "--html"))
