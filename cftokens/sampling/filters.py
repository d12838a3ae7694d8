"""From logits to the distribution that is sampled: temperature, then top-k, top-p and min-p."""

import math

import numpy as np
import torch

from cftokens.options.settings import Settings

# Sorting a vocabulary takes milliseconds on a CPU, and the nucleus is nearly always this small.
_USUAL_NUCLEUS = 512


def distribution(logits: torch.Tensor, settings: Settings, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """[rows, width]. Tokens that tie at a filter's edge all stay.

    Greedy decoding needs no filters, and reports probabilities at temperature 1.
    """
    p = logits.to(dtype, copy=True).mul_(1 / (settings.temperature or 1)).softmax(-1)
    if not settings.temperature:
        return p
    if 0 < settings.top_k < p.shape[-1]:
        p = _keep(p, p.topk(settings.top_k).values[:, -1:])
    if settings.top_p < 1:
        p = _keep(p, _nucleus_floor(p, settings.top_p))
    if settings.min_p:
        p = _keep(p, p.amax(-1, keepdim=True) * settings.min_p)
    return p


def probability_error(logits: torch.Tensor, settings: Settings, slack: float) -> torch.Tensor:
    """About how far each of `distribution`'s probabilities moves if the logits move by up to `slack`.

    A token at a filter's edge may be all in or all out, and takes its share from the others.
    """
    p, shift = distribution(logits, settings), slack / settings.temperature
    error = p * math.expm1(min(shift, 1))
    if not settings.filters:
        return error
    scaled = (logits.double() - logits.amax(-1, keepdim=True)) / settings.temperature
    edge = scaled.masked_fill(p == 0, 0).amin(-1, keepdim=True)
    first_out = scaled.masked_fill(p > 0, -math.inf).amax(-1, keepdim=True)
    unsure = (scaled >= first_out - 2 * shift) & (scaled <= edge + 2 * shift) & (scaled < 0)
    mass = scaled.exp_().mul_(p.amax(-1, keepdim=True)).mul_(unsure)
    return error.add_(mass).add_(p * mass.sum(-1, keepdim=True))


def _keep(p: torch.Tensor, floor: torch.Tensor) -> torch.Tensor:
    p.masked_fill_(p < floor, 0)
    return p.div_(p.sum(-1, keepdim=True))


def _nucleus_floor(p: torch.Tensor, mass: float) -> torch.Tensor:
    """The least probability in the smallest set of likeliest tokens that holds `mass`."""
    top = _likeliest(p, mass)
    last = (top.cumsum(-1) < mass).sum(-1, keepdim=True)
    return top.gather(-1, last.clamp_(max=top.shape[-1] - 1))


def _likeliest(p: torch.Tensor, mass: float) -> torch.Tensor:
    """Each row's highest probabilities in falling order, at least as many as hold `mass`."""
    if not p.is_cpu:
        return p.sort(descending=True).values
    top = p.topk(min(_USUAL_NUCLEUS, p.shape[-1])).values
    if bool((top.sum(-1) >= mass).all()):
        return top
    return torch.from_numpy(np.sort(p.numpy())).flip(-1)  # many times as fast as torch's sort
