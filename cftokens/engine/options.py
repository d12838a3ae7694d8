"""Reading the keyword options that the public functions share."""

from collections.abc import Mapping
from typing import Any

from cftokens.engine.drafting import draft_name
from cftokens.names import Machine
from cftokens.settings import Settings


def read_options(options: Mapping[str, Any], base: Settings | None = None) -> tuple[Settings, Machine, Any]:
    """The settings, the machine, and the draft as it was given, which may be an object."""
    machine, rest = Machine.split(options)
    draft = rest.get("draft")
    return (base or Settings()).changed(rest | {"draft": draft_name(draft)}), machine, draft
