"""Short hashes that stand for some facts in a stored file."""

import hashlib
from typing import Any

import orjson


def key_of(*facts: Any) -> str:
    """Stored files rely on the same facts always giving the same key."""
    data = orjson.dumps(facts, default=repr, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    return hashlib.blake2b(data, digest_size=12).hexdigest()
