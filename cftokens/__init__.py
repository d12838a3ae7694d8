"""Counterfactual token generation: hold a model's sampling noise fixed, and change anything else.

The names here are the whole public interface. They are imported on first use, since torch is slow to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cftokens.building import build_vocab as build_vocab
    from cftokens.comparison import Comparison as Comparison
    from cftokens.comparison import compare as compare
    from cftokens.errors import Error as Error
    from cftokens.errors import InputError as InputError
    from cftokens.errors import Interrupted as Interrupted
    from cftokens.export import export_noise as export_noise
    from cftokens.generation import generate as generate
    from cftokens.generation import observe as observe
    from cftokens.interventions import counterfactual as counterfactual
    from cftokens.models.loading import load as load
    from cftokens.processor import NoiseProcessor as NoiseProcessor
    from cftokens.report.html import to_html as to_html
    from cftokens.stored import read_run as read_run
    from cftokens.study.evaluation import evaluate as evaluate
    from cftokens.study.running import run as run
    from cftokens.trace import Trace as Trace
    from cftokens.verification import replay as replay

_HOMES = {
    "Comparison": "comparison",
    "Error": "errors",
    "InputError": "errors",
    "Interrupted": "errors",
    "NoiseProcessor": "processor",
    "Trace": "trace",
    "build_vocab": "building",
    "compare": "comparison",
    "counterfactual": "interventions",
    "evaluate": "study.evaluation",
    "export_noise": "export",
    "generate": "generation",
    "load": "models.loading",
    "observe": "generation",
    "read_run": "stored",
    "replay": "verification",
    "run": "study.running",
    "to_html": "report.html",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cftokens' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cftokens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
