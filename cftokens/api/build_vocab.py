"""Building the joint vocabulary's files."""

from collections.abc import Sequence
from typing import Any, Unpack

from cftokens.api.keywords import LoadKeywords
from cftokens.backends.pool import ModelLike
from cftokens.base.errors import Error, InputError, warn
from cftokens.engine.session import session
from cftokens.options.names import DEFAULT_MODELS, LoadOptions, read_models_file
from cftokens.text.joint_vocabulary import FORMAT, MATCHES, JointVocabulary


def build_vocab(
    models: Sequence[ModelLike] | None = None, *, match: str | None = None, **options: Unpack[LoadKeywords]
) -> dict[str, Any]:
    """Add the models' tokens to the vocabulary folder, and return what vocab_info.json then holds.

    Ids that exist are kept. `match` is bytes or string: by default the folder's own, or else bytes.
    """
    load = LoadOptions.of(options)
    if match not in (None, *MATCHES):
        raise InputError(f"--match must be bytes or string, not {match!r}.")
    joint = JointVocabulary.load(load.vocab_dir) or JointVocabulary(match or "bytes")
    if match not in (None, joint.match):
        raise InputError(
            f"{load.vocab_dir} holds a vocabulary matched by {joint.match}, whose ids must not change."
            f" Build the one matched by {match} in another --vocab-dir."
        )
    models = [models] if isinstance(models, str) else models
    members = {}
    for model in models or read_models_file(load.vocab_dir).get("models") or DEFAULT_MODELS:
        name, table = session.pool.table(model, load)
        if table.is_hidden:
            raise InputError(f"{name} gives whole replies, and does not show its tokens. Name its tokenizer instead.")
        members[name] = joint.add(table)

    earlier = {}
    for name in (name for name in joint.models if name not in members):
        try:
            spellings = joint.spellings(session.pool.table(name, load)[1]).values()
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
    joint.save(load.vocab_dir, info)
    return info
