"""Loading a model ahead of its use."""

from typing import Any, Unpack

from cftokens.api.keywords import LoadKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.backends.protocol import Model
from cftokens.engine.session import session
from cftokens.options.names import LoadOptions


def load(model: ModelLike, tokenizer: Any = None, **options: Unpack[LoadKeywords]) -> Model:
    """Load a model, to pass to many calls. It stays in memory for as long as you hold it."""
    return session.pool.get(paired(model, tokenizer), LoadOptions.of(options), role=None)
