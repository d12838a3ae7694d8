"""The seed of a run's row."""

import hashlib


def sample_seed(base: int, prompt_id: str | int, sample: int) -> int:
    """53 bits, so that every JSON reader keeps the seed whole. Stored runs rely on it never changing."""
    digest = hashlib.blake2b(f"{base}/{sample}/{prompt_id}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11
