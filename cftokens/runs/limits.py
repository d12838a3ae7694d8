"""Whether a stored text holds under another limit of its length."""

from cftokens.records.record import StoredCall
from cftokens.runs.plan import CutOffRow
from cftokens.runs.provenance import Difference


def check_limit(text: StoredCall, limit: int) -> None:
    """A text that ended by itself is the same under any limit that it fits in."""
    old_limit = text.settings.max_new_tokens
    if old_limit == limit:
        return
    if len(text.token_ids) > limit or not text.settings.follows_noise or text.model.hides_tokens:
        raise Difference(f"it was made with --max-new-tokens {old_limit}, not {limit}")
    if text.finish_reason == "length":
        raise CutOffRow
