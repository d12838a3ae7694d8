"""The recipes of docs/recipes.md. Each must run alone, after the start of that page, with no other file."""

import doc_commands

_PAGE = (doc_commands.ROOT / "docs/recipes.md").read_text(encoding="utf-8")
_SETUP, *_SECTIONS = _PAGE.split("\n## ")
RECIPES = {section.partition("\n")[0]: f"{_SETUP}\n{section}" for section in _SECTIONS}


def follow(recipe, folder, *flags):
    """For a test in another engine's environment. `folder` stands for every model."""
    assert doc_commands.follow(recipe, [folder], stand_ins=False, flags=flags, other_engines=True)
