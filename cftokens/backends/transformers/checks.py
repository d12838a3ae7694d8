"""A kernel earns its place on a device by giving the CPU's result there."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from cftokens.backends.transformers.precision import full_float32
from cftokens.base.errors import brief, warn


class Mismatch(Exception):
    """A kernel ran, and gave a wrong result."""


@dataclass(frozen=True)
class KernelCheck:
    name: str
    #: Tries the kernel on a device, and raises an error if it is not fit for use.
    run: Callable[[torch.device], None]
    #: What happens at load if it is not.
    otherwise: str = ""

    def fault(self, device: torch.device) -> str | None:
        try:
            with torch.no_grad(), full_float32():
                self.run(device)
        except Mismatch as mismatch:
            return str(mismatch)
        except Exception as error:  # a missing library, a compiler or a driver may raise anything
            return f"fails ({brief(error)[:100]})"
        return None

    def passes(self, devices: Iterable[torch.device]) -> bool:
        """If it does not, a warning says so."""
        for device in sorted(devices, key=str):
            if fault := self.fault(device):
                warn(f"On {device}, the {self.name} {fault}. {self.otherwise} `cftokens doctor` tells more.")
                return False
        return True


def compare(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """`expected` is on the CPU. The tolerance is relative to its norm."""
    error = float((found.cpu().double() - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise Mismatch(f"is off by {error:.0e}")


def sample(*shape: int) -> torch.Tensor:
    """Normal values that depend on the shape alone, and leave the caller's random state as it is."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
