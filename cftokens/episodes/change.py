"""A change to a program's episode, as far as it can be worked out and checked without the episode."""

from dataclasses import replace

from cftokens.backends.pool import ModelLike
from cftokens.base.errors import InputError
from cftokens.base.option import check_text
from cftokens.engine.change import Change
from cftokens.engine.session import Session, Setup
from cftokens.episodes.overrides import overrides_of, settings_of
from cftokens.options.edits import EditOptions
from cftokens.records.episode import Overrides


def overrides_after(change: Change, base: Overrides) -> Overrides:
    """Those of a call that had `base`."""
    overrides = overrides_of(change.options, base)
    if change.options.calls.replace_input is None:
        return overrides
    old, new = change.options.calls.replace_input
    return replace(overrides, replacements=(*overrides.replacements, (old, new)))


def setup_after(change: Change, base: Overrides) -> Setup:
    return Setup(settings_of(overrides_after(change, base)), change.options.load)


def check_change(session: Session, change: Change, model: ModelLike, overrides: Overrides) -> None:
    """Refuse what cannot be done to an episode of this model and these overrides. No weights are read."""
    if change.prompt is not None:
        check_text(change.prompt, "A program's prompt")
    _check_edit(change.options.edit)
    _check_place(change)
    writer = model if change.model is None else change.model
    session.check(writer, setup_after(change, overrides), is_edited=change.options.edit.changes_text)


def _check_edit(edit: EditOptions) -> None:
    if edit.replace_token is not None or edit.replace_at is not None:
        raise InputError("--replace-token and `replace_at` name a place in one text. For an episode, use --replace.")
    if edit.replace is None and edit.hold_until is not None:
        raise InputError("For an episode, --hold-until goes with --replace. Give that too.")


def _check_place(change: Change) -> None:
    """Another prompt or program may make other calls from its start, so a recorded call's number means nothing."""
    where = change.options.calls
    if where.from_call is None and where.only_call is None:
        return
    place = "--from-call" if where.only_call is None else "--only-call"
    if change.prompt is not None:
        raise InputError(
            f"The program reads its prompt at the start, so --to-prompt cannot go with {place}."
            " To change what the model sees in later calls, use --replace-input.",
            in_python={"to_prompt": "prompt"},
        )
    if change.changes_program:
        raise InputError(
            f"Another program runs from its start, so --to-program cannot go with {place}. Drop {place}:"
            " a request that is as it was gets its recorded reply anyway."
        )
