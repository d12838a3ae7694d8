"""Reading the keyword options that the public functions share."""

from collections.abc import Mapping
from typing import Any

from cftokens.core.names import Machine
from cftokens.core.settings import Settings
from cftokens.engine.drafts.choice import draft_name


def read_options(options: Mapping[str, Any], base: Settings | None = None) -> tuple[Settings, Machine, Any]:
    """The settings, the machine, and the draft as it was given, which may be an object."""
    machine, rest = Machine.split(options)
    draft = rest.get("draft")
    return (base or Settings()).changed(rest | {"draft": draft_name(draft)}), machine, draft
