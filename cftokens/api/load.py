"""Loading a model ahead of its use."""

from typing import Any

from cftokens.api._session import session
from cftokens.backends.pool import ModelLike, paired
from cftokens.backends.protocol import Model
from cftokens.core.names import LoadOptions


def load(model: ModelLike, tokenizer: Any = None, **options: Any) -> Model:
    """Load a model, to pass to many calls. It stays in memory for as long as you hold it."""
    loaded = session.pool.get(paired(model, tokenizer), LoadOptions.of(options), role=None)
    loaded.prepare()
    return loaded
