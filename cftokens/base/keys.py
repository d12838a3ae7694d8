"""Short hashes that stand for some facts in a stored file."""

import hashlib
from typing import Any

import orjson


def key_of(*facts: Any) -> str:
    """Stored files rely on the same facts always giving the same key."""
    try:
        data = orjson.dumps(facts, default=repr, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:  # an integer of over 64 bits, or half of a character
        data = ascii(facts).encode()
    return hashlib.blake2b(data, digest_size=12).hexdigest()
