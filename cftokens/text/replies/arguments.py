"""A tool call's arguments, in each notation that models write. What cannot be read raises a `ValueError`."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from cftokens.text.replies.markers import GEMMA_QUOTE

# Models put real line breaks in strings, which strict JSON forbids.
_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_WORD = re.compile(r"(?<=[:,\[])\s*(True|False|None)(?=\s*[,}\]])")
_SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value that comes next, and where it ends."""
    return _JSON.raw_decode(text, after_space(text, start))


def json_of(text: str) -> Any:
    return _JSON.decode(text)


def after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def from_gemma(text: str) -> Any:
    """Gemma 4 writes JSON with bare keys, and with a token of its own for the quotes around a string."""
    parts = text.split(GEMMA_QUOTE)
    for number, part in enumerate(parts):
        if number % 2:
            parts[number] = json.dumps(part)
        else:
            part = _BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":" if key[1].strip() else key[0], part)
            parts[number] = _PYTHON_WORD.sub(lambda word: _PYTHON_WORDS[word[1]], part)
    return _JSON.decode("".join(parts))


def from_python(text: str) -> list[tuple[str, dict[str, Any]]]:
    """The name and the arguments of each call in `[f(a=1), g()]`, or in `f.call(a=1)` on each line. Nothing is run."""
    try:
        lines = ast.parse(text.strip()).body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("it is not Python") from error
    trees = [line.value if isinstance(line, ast.Expr) else line for line in lines]
    if not trees:
        raise ValueError("it is empty")
    calls = []
    for node in (node for tree in trees for node in (tree.elts if isinstance(tree, ast.List) else [tree])):
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("it is not a call with named arguments")
        arguments = {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}
        calls.append((ast.unparse(node.func).removesuffix(".call"), arguments))
    return calls


def _literal(node: ast.expr) -> Any:
    """Some models write JSON's words in Python's notation."""
    if isinstance(node, ast.Name) and node.id in _PYTHON_WORDS.values():
        return json_of(node.id)
    return ast.literal_eval(node)


def typed(text: str, name: str, parameters: Mapping[str, Any]) -> Any:
    """Between tags, 7 and "7" look alike. The parameter's schema says which is meant, and without one it is text."""
    properties = parameters.get("properties")
    schema = properties.get(name) if isinstance(properties, Mapping) else None
    if not isinstance(schema, Mapping):
        return text
    try:
        value = _JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        value = _python_value(text)
    allowed = _types_in(schema, parameters, followed={})
    if allowed == {"integer"} and isinstance(value, float) and value.is_integer():
        return int(value)
    kinds = _SCHEMA_TYPES.get(type(value), set())
    fits = kinds & allowed if allowed else kinds
    return value if fits else text


def _python_value(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip()) if text.lstrip().startswith(("[", "{")) else text
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text


def _types_in(schema: Any, root: Mapping[str, Any], followed: dict[str, set[str]]) -> set[str]:
    """The types that a schema allows. It is empty where the schema does not say. No reference is `followed` twice."""
    if not isinstance(schema, Mapping):
        return set()
    reference = schema.get("$ref")
    if isinstance(reference, str):
        if reference not in followed:
            followed[reference] = set()
            followed[reference] = _types_in(_referred_to(reference, root), root, followed)
        return followed[reference]
    types = set(map(str, _as_list(schema.get("type"))))
    for value in [schema["const"]] if "const" in schema else _as_list(schema.get("enum")):
        types |= _SCHEMA_TYPES.get(type(value), {"string"})
    for keyword in ("anyOf", "oneOf", "allOf"):
        for option in _as_list(schema.get(keyword)):
            its_types = _types_in(option, root, followed)
            if not its_types:
                return set()
            types |= its_types
    return types


def _referred_to(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
