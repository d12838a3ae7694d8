"""The traces command."""

import datetime
from typing import Annotated

import typer

import cftokens
from cftokens.base import home
from cftokens.base.errors import InputError
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, note, show, show_json, show_text, write_page
from cftokens.records.stored import as_trace
from cftokens.report.outlines import outline_of
from cftokens.report.phrases import count
from cftokens.report.terminal import harmless
from cftokens.report.trace import listing_heading, listing_text


def traces(
    action: Annotated[str, typer.Argument(help="list, show or delete.")] = "list",
    trace: Annotated[str | None, typer.Argument(help="The start of an id, or `last`.", show_default=False)] = None,
    *,
    search: Annotated[str, typer.Option(help="List those that hold all these words.", show_default=False)] = "",
    limit: Annotated[int | None, typer.Option(help="List only the newest N.")] = None,
    before: Annotated[str | None, typer.Option(metavar="DATE", help="Delete all from before this day.")] = None,
    html: o.Html = None,
    json: o.Json = False,
) -> None:
    """List the stored traces, newest first. Show one, or delete some."""
    if action not in ("list", "show", "delete"):
        raise InputError(f"`traces` can list, show or delete, and not {action!r}. To search, use --search.")
    if html and action != "show":
        raise InputError("--html shows one trace. Use it with `traces show`.")
    if before is not None:
        if action != "delete" or trace or search or limit:
            raise InputError("--before goes with `traces delete`, and with no trace, --search or --limit. Drop those.")
        _delete_before(before, json)
    elif action == "list":
        _list(f"{search} {trace or ''}".strip(), limit, json)
    elif trace is None:
        raise InputError(f"`traces {action}` takes a trace. Give the start of its id, or `last`.")
    elif action == "delete":
        path = home.delete(trace)
        show_json({"deleted": path.stem}) if json else show_text(harmless(f"Deleted {path}\n"))
    else:
        check_outputs(html)
        found = as_trace(trace)
        show_json(found.to_dict()) if json else show(outline_of(found))
        write_page(html, found)


def _list(search: str, limit: int | None, json: bool) -> None:
    found = cftokens.traces(search, limit)
    if json:
        show_json([vars(one) for one in found])
    elif found:
        note(listing_heading(found))  # standard output has one line for each trace, and no other
        show_text(listing_text(found))
    else:
        note(f"No trace in {home.folder()} matches." if search else f"{home.folder()} holds no traces yet.")


def _delete_before(day: str, json: bool) -> None:
    try:
        time = datetime.datetime.fromisoformat(day).astimezone(datetime.UTC)
    except (ValueError, OverflowError):
        raise InputError(f"--before takes a day, as in 2026-12-01, and not {day!r}.") from None
    deleted = [home.delete(path).stem for path in home.stored_before(time)]
    if json:
        show_json({"deleted": deleted})
    else:
        show_text(harmless(f"Deleted {count(len(deleted), 'trace')} from {home.folder()}\n"))
