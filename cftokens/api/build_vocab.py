"""Building the joint vocabulary's files."""

from collections.abc import Sequence
from typing import Any, Unpack

from cftokens.backends.pool import ModelLike, resolve
from cftokens.backends.transformers import hub
from cftokens.core.errors import Error, InputError, warn
from cftokens.core.names import DEFAULT_MODELS, Machine, MachineOptions, parse_name, read_models_file
from cftokens.vocabulary.joint import FORMAT, MATCHES, JointVocabulary
from cftokens.vocabulary.table import TokenTable


def build_vocab(
    models: Sequence[ModelLike] | None = None, *, match: str | None = None, **options: Unpack[MachineOptions]
) -> dict[str, Any]:
    """Add the models' tokens to the vocabulary folder, and return what vocab_info.json then holds.

    Ids that exist are kept. `match` is bytes or string: by default the folder's own, or else bytes.
    """
    machine = Machine.of(options)
    if match not in (None, *MATCHES):
        raise InputError(f"--match must be bytes or string, not {match!r}.")
    joint = JointVocabulary.load(machine.vocab_dir) or JointVocabulary(match or "bytes")
    if match not in (None, joint.match):
        raise InputError(
            f"{machine.vocab_dir} holds a vocabulary matched by {joint.match}, whose ids must not change."
            f" Build the one matched by {match} in another --vocab-dir."
        )
    models = [models] if isinstance(models, str) else models
    members = {}
    for model in models or read_models_file(machine.vocab_dir).get("models") or DEFAULT_MODELS:
        name, table = _table(model, machine)
        members[name] = joint.add(table)

    earlier = {}
    for name in (name for name in joint.models if name not in members):
        try:
            spellings = joint.spellings(_table(name, machine)[1]).values()
            earlier[name] = {joint.ids[token] for token in spellings if token in joint.ids}
        except Error:
            warn(f"The tokenizer of {name} cannot be loaded now. Its tokens keep their ids, but are not counted.")
    members = earlier | members
    info = {
        "format": FORMAT,
        "match": joint.match,
        "joint_length": len(joint.ids),
        "vocab_length": {name: len(ids) for name, ids in members.items()},
        "common_tokens": {a: {b: len(members[a] & members[b]) for b in members if b != a} for a in members},
    }
    joint.save(machine.vocab_dir, info)
    return info


def _table(model: Any, machine: Machine) -> tuple[str, TokenTable]:
    if isinstance(model, str):
        return model, hub.load_table(parse_name(model, machine.vocab_dir), machine)
    if hasattr(model, "get_vocab"):
        return model.name_or_path or type(model).__name__, TokenTable(model)
    loaded = resolve(model, machine)
    return loaded.info.label, loaded.table
