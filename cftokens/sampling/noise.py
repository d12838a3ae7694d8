"""Noise as a pure function of (seed, stream, index, entry). Version 1: it must never change.

docs/causal-model.md is its specification. Torch has no unsigned 64-bit arithmetic, so the words here are
signed: sums and products wrap alike, and a mask turns the arithmetic shift into a logical one.
"""

import hashlib
import struct
from collections.abc import Sequence

import torch

#: The stream that picks tokens.
TOKENS = "token"

# The finaliser of SplitMix64, which is Stafford's Mix13.
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None))


def row_key(seed: int, stream: str, index: int) -> int:
    message = struct.pack("<QQ", seed, index) + stream.encode()
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little", signed=True)


def uniforms(rows: Sequence[int] | torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[rows, entries] of float64, strictly inside (0, 1), with the same bits on every device."""
    words = torch.as_tensor(rows).to(keys.device, non_blocking=True)[:, None] ^ keys
    scratch = torch.empty_like(words)
    for shift, multiplier in ROUNDS:
        words ^= torch.bitwise_right_shift(words, shift, out=scratch).bitwise_and_(2 ** (64 - shift) - 1)
        if multiplier:
            words *= multiplier
    # The top 52 bits become the mantissa of a number in [1, 2). Half a unit keeps the result off 0.
    words.bitwise_right_shift_(12).bitwise_and_(2**52 - 1).bitwise_or_(0x3FF << 52)
    return words.view(torch.float64).sub_(1 - 2**-53)


def exponentials(rows: Sequence[int] | torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Exp(1) draws. Minus their logarithm is the Gumbel noise."""
    return uniforms(rows, keys).log_().neg_()


def uniform(seed: int, stream: str, index: int, key: int = 0) -> float:
    """One value of `uniforms`, without tensors."""
    word = (row_key(seed, stream, index) ^ key) % 2**64
    for shift, multiplier in ROUNDS:
        word = (word ^ word >> shift) * (multiplier or 1) % 2**64
    return ((word >> 12) + 0.5) / 2**52
