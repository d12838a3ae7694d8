import re

import pytest
from doc_commands import ROOT, commands_of, follow
from recipes import RECIPES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_COMMANDS = [
    page
    for page in PAGES
    if page.name != "recipes.md" and any(command.runs for command in commands_of(page.read_text(encoding="utf-8")))
]
#: A reader follows these in an empty folder, so they get no stand-ins for files.
SELF_CONTAINED = ("README.md", "tutorial.md")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_runs(name, folders):
    follow(RECIPES[name], [folders["a"], folders["b"]], stand_ins=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, folders):
    text = page.read_text(encoding="utf-8")
    follow(text, [folders["a"], folders["b"]], stand_ins=page.name not in SELF_CONTAINED)


def test_a_wrong_command_in_the_docs_is_found(folders):
    models = [folders["a"]]
    assert follow("```console\n$ cftokens generate Hi && cftokens replay last\ncftokens said so\n```", models) == 2
    with pytest.raises(AssertionError, match="failed"):
        follow("```\ncftokens replay missing.json\n```", models)
    with pytest.raises(AttributeError):
        follow("```python\nimport cftokens\ncftokens.generat\n```", models)
    not_run = "<!-- not run: an example -->\n```sh\ncftokens replay missing.json {}\n```"
    assert follow(not_run.format("--json"), models) == 0
    with pytest.raises(Exception, match="No such option"):
        follow(not_run.format("--jason"), models)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
            anchor
        )
