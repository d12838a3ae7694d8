"""A stored score is used again only if its function would give it again."""

import json
import sys
from pathlib import Path

import pytest
import toys

import cftokens
from cftokens.scoring.function_identity import identity_of

pytestmark = pytest.mark.filterwarnings("ignore::cftokens.core.errors.Notice")
CALLABLE = "class F:\n  {}\n  def __call__(self, text, record): return {}\nf = F()"
#: In each, @ stands for something that the user edits.
COVERED = [
    "WORD = '@'\ndef f(text, record): return sum(c == WORD for c in text)",
    "WORDS = ['@']\ndef f(text, record): return text in WORDS",
    "import functools\nf = functools.partial(lambda text, record, words: text in words, words={'@'})",
    CALLABLE.format("def word(self): return '@'", "self.word()"),
    CALLABLE.format("def __init__(self): self.log, self.word = [], '@'", "self.log.append(text) or self.word"),
    "import types\nh = types.ModuleType('h')\nh.__file__, h.g = 'h.py', lambda: '@'\nf = lambda *_: h.g()",
    "log = []\ndef f(text, record):\n  log.append(text)\n  return '@'",
    "n, counts = 0, {'n': 0}\ndef f(text, record):\n  global n\n  n += 1\n  counts['n'] += 1\n  return '@'",
    "from fractions import Fraction\nfrom math import sqrt\ndef f(*_):\n  import re\n  return Fraction(sqrt(4)), '@'",
    "import cftokens\nright = cftokens.scorer('regex:@')\nf = lambda text, record: right(text, record)",
    "def f(text, record):\n  print(text, file=open('log', 'a'))\n  return '@'",
]
UNSEEN = {
    "F.word": CALLABLE.format("word = '@'", "self.word"),
    "words": CALLABLE.format("def __init__(self): self.words = {'a': '@'}", "self.words['a']"),
    "Rules": "class Rules:\n  word = '@'\ndef f(text, record): return Rules.word",
    "WEIGHTS": "WEIGHTS = {'a': '@'}\ndef f(text, record):\n  found = []\n  found.append(WEIGHTS['a'])\n  return found",
    "config": "import types\nconfig = types.SimpleNamespace(word='@')\nf = lambda *_: config.word",
    "cache": "cache = None\ndef f(text, record):\n  global cache\n  cache = cache or 1\n  return cache",
    "f.word": "def f(text, record): return f.word\nf.word = '@'",
    "look_up": "look_up = {'a': '@'}.get\nf = lambda text, record: look_up(text)",
    "log": "log = []\ndef g(): return len(log)\ndef f(text, record):\n  log.append(1)\n  return z()\nz = g",
    "the module my_rules": "def f(text, record):\n  import my_rules\n  return my_rules.WORD",
    "a file or the environment": "def f(text, record): return text in open('words.txt').read()",
}


def identity(source, word="a", version=None):
    names = {}
    exec(source.replace("@", word), names)
    if version:
        names["f"].version = version
    return identity_of(names["f"])


@pytest.mark.parametrize("source", COVERED)
def test_an_edited_scorer_is_another_one(source):
    assert identity(source) == identity(source) != identity(source, "b")
    assert not identity(source).unseen


@pytest.mark.parametrize("name", UNSEEN)
def test_what_the_key_does_not_cover_is_named_unless_there_is_a_version(name):
    assert name in identity(UNSEEN[name]).unseen
    first, again, second = (identity(UNSEEN[name], version=version) for version in (1, 1, 2))
    assert first == again != second and not first.unseen


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a scorer is known by its bytecode")
def test_functions_keep_the_keys_of_release_2():
    stored = json.loads((Path(__file__).parents[1] / "fixtures/release-2/function-keys.json").read_bytes())
    assert {source: identity(source).key for source in stored} == stored


def study(**options):
    prompts = [{"prompt": "a", "answer": 10**20}, {"prompt": "b", "answer": 1}]
    models = {"x": toys.chain(0), "y": toys.chain(1)}
    return cftokens.evaluate(prompts, models, samples=2, max_new_tokens=4, no_cross=True, output="e", **options)


def test_a_scorer_whose_class_attribute_changed_scores_again():
    class Scorer:
        points = 1

        def __call__(self, text, record):
            return self.points

    with pytest.warns(UserWarning, match=r"reads Scorer\.points.* set Scorer\.version = 1"):
        assert study(scorer=Scorer()).models[0].mean == 1
    Scorer.points = 2
    assert study(scorer=Scorer()).models[0].mean == 2


def test_reuse_is_counted_and_rescore_replaces_what_was_stored():
    state = {"sign": 1}
    calls = []

    def scorer(text, record):
        calls.append("score")
        return state["sign"]

    def judge(a, b, record):
        calls.append("verdict")
        return state["sign"]

    scorer.version = judge.version = 1
    first = study(scorer=scorer, judge=judge)
    made = len(calls)
    state["sign"] = -1
    told = f"Reused {calls.count('score')} scores and {calls.count('verdict')} verdicts.* --rescore"
    with pytest.warns(UserWarning, match=told):
        assert study(scorer=scorer, judge=judge).models[0].mean == 1
    for rescore in (True, False):
        later = study(scorer=scorer, judge=judge, rescore=rescore)
        assert (later.models[0].mean, len(calls)) == (-1, 2 * made)
        assert later.pairs[0].judge.win == first.pairs[0].judge.loss > 0
    with pytest.warns(UserWarning, match="Name their judge again"):
        assert study(scorer=scorer, rescore=True).pairs[0].judge is None
