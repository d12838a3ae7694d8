"""Checking that this machine computes what it should."""

import tempfile
import warnings
from collections.abc import Iterator

import torch

from cftokens.backends import machine
from cftokens.backends.diagnosis import Check, Diagnosis
from cftokens.backends.protocol import Model, Tokens
from cftokens.backends.transformers import tiny_model
from cftokens.backends.transformers.cpu import linear
from cftokens.backends.transformers.cuda import checks as cuda_checks
from cftokens.base.errors import Notice, brief
from cftokens.engine.generation import generate
from cftokens.engine.session import Session, Setup
from cftokens.options.names import LoadOptions
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt

_KERNEL_CHECKS = {"cpu": [linear.CHECK], "cuda": cuda_checks.ALL, "mps": [tiny_model.FORWARD_PASS]}
#: Their lengths differ, so that a batch of them is padded.
_PROMPTS = ("a", "one", "two of", "three and", "4", "five more to go", "six or so", "seven, and then the last")
_TOKENS = 8


def doctor() -> Diagnosis:
    """List the versions, devices and backends, and check each device's kernels and tokens. It needs no download."""
    session = Session()  # one of its own, which leaves the caller's loaded models alone
    devices = machine.devices()
    checks: list[Check] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tiny_model.save(folder)
        # A model that is given as an object runs on plain transformers, without any kernel of ours.
        plain = session.pool.get((tiny_model.build(), tiny_model.tokenizer()), LoadOptions())
        expected = _texts(session, plain, batch_size=len(_PROMPTS))
        for device in devices:
            checks += _kernel_checks(device.name)
            checks += _token_checks(session, folder, device.name, expected)
    passed = all(check.passed for check in checks)
    return Diagnosis(passed, machine.versions(), devices, machine.backends(), tuple(checks))


def _kernel_checks(name: str) -> Iterator[Check]:
    device = torch.device(name)
    for kernel in _KERNEL_CHECKS[device.type]:
        fault = kernel.fault(device)
        yield Check(name, kernel.name, fault is None, f"It {fault}. {kernel.otherwise}".strip() if fault else "")


def _token_checks(session: Session, folder: str, device: str, expected: list[Tokens]) -> Iterator[Check]:
    for batch_size in (1, len(_PROMPTS)):
        name = f"the CPU's tokens at batch {batch_size}"
        try:
            with warnings.catch_warnings(action="ignore", category=Notice):  # the kernels' checks have said it
                model = session.pool.get(folder, LoadOptions(device=device))
            texts = _texts(session, model, batch_size)
        except Exception as error:  # whatever breaks is a finding, and the other devices are still to be checked
            yield Check(device, name, False, f"It fails ({brief(error)}).")
            continue
        equal = sum(text == wanted for text, wanted in zip(texts, expected, strict=True))
        detail = f"{equal} of {len(texts)} texts are the same, in the {model.info.arithmetic} arithmetic."
        yield Check(device, name, equal == len(texts), detail)


def _texts(session: Session, model: Model, batch_size: int) -> list[Tokens]:
    arm = session.arm(model, Setup(Settings(max_new_tokens=_TOKENS), LoadOptions()))
    requests = [arm.request(Prompt.of(prompt, raw=True), seed) for seed, prompt in enumerate(_PROMPTS)]
    traces = dict(generate(requests, batch_size))
    return [traces[number].token_ids for number in range(len(requests))]
