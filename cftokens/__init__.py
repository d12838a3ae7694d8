"""Counterfactual token generation: hold a model's sampling noise fixed, and change anything else.

The names here are the whole public interface. They are imported on first use, since torch is slow to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cftokens.base.results import Viewable

if TYPE_CHECKING:
    from cftokens.api.audit import audit as audit
    from cftokens.api.build_vocab import build_vocab as build_vocab
    from cftokens.api.chat import Chat as Chat
    from cftokens.api.compare import compare as compare
    from cftokens.api.counterfactual import counterfactual as counterfactual
    from cftokens.api.doctor import doctor as doctor
    from cftokens.api.evaluate import evaluate as evaluate
    from cftokens.api.explain import explain as explain
    from cftokens.api.export_noise import export_noise as export_noise
    from cftokens.api.generate import generate as generate
    from cftokens.api.load import load as load
    from cftokens.api.locate import locate as locate
    from cftokens.api.observe import observe as observe
    from cftokens.api.read_run import read_run as read_run
    from cftokens.api.record import record as record
    from cftokens.api.replay import replay as replay
    from cftokens.api.run import run as run
    from cftokens.api.scorer import scorer as scorer
    from cftokens.api.traces import traces as traces
    from cftokens.base.errors import Error as Error
    from cftokens.base.errors import InputError as InputError
    from cftokens.base.errors import Interrupted as Interrupted
    from cftokens.integrations.noise_processor import NoiseProcessor as NoiseProcessor
    from cftokens.records.comparison import Comparison as Comparison
    from cftokens.records.episode import Episode as Episode
    from cftokens.records.trace import Trace as Trace
    from cftokens.report.html import to_html as to_html

_HOMES = {
    "Chat": "api.chat",
    "Comparison": "records.comparison",
    "Episode": "records.episode",
    "Error": "base.errors",
    "InputError": "base.errors",
    "Interrupted": "base.errors",
    "NoiseProcessor": "integrations.noise_processor",
    "Trace": "records.trace",
    "audit": "api.audit",
    "build_vocab": "api.build_vocab",
    "compare": "api.compare",
    "counterfactual": "api.counterfactual",
    "doctor": "api.doctor",
    "evaluate": "api.evaluate",
    "explain": "api.explain",
    "export_noise": "api.export_noise",
    "generate": "api.generate",
    "load": "api.load",
    "locate": "api.locate",
    "observe": "api.observe",
    "read_run": "api.read_run",
    "record": "api.record",
    "replay": "api.replay",
    "run": "api.run",
    "scorer": "api.scorer",
    "to_html": "report.html",
    "traces": "api.traces",
}
__all__ = list(_HOMES)
Viewable.view = lambda result: importlib.import_module("cftokens.report.html").notebook_view(result)


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'cftokens' has no attribute {name!r}")
        return getattr(importlib.import_module(f"cftokens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
