"""Recording one execution of a program."""

import datetime
from contextlib import closing
from typing import Any, Unpack

from cftokens.api.keywords import RecordKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.base import files
from cftokens.base.errors import Error
from cftokens.base.option import check_text
from cftokens.base.outputs import refuse_replacing
from cftokens.engine.arm import RIVALS
from cftokens.engine.session import session
from cftokens.episodes.folder import WorkingFolder
from cftokens.episodes.notices import no_call_message, warn_of_unanswered
from cftokens.episodes.overrides import overrides_of
from cftokens.episodes.program import describe
from cftokens.episodes.script import CallPlan, Script
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.option_set import OptionSet
from cftokens.options.program import Command, ProgramOptions
from cftokens.options.settings import BATCH_SIZE, Settings
from cftokens.records.episode import Episode


def record(
    prompt: str = "",
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    program: Command,
    output: files.PathLike | None = None,
    **options: Unpack[RecordKeywords],
) -> Episode:
    """Run `program` with `prompt` on its standard input, answer its calls with `model`, and keep every one.

    The sampling options and `system`, where given, override the program's own. A program that fails still gives an
    episode, whose `failure` says how. Ctrl-C raises `Interrupted`, whose `result` is the episode so far.
    """
    check_text(prompt, "The prompt")
    given = OptionSet.parse({**options, "program": program}, Settings, ChatOptions, ProgramOptions)
    setup = session.setup(given)
    given.program.refuse_jobs()
    overrides = overrides_of(given)
    refuse_replacing([output], [model, program, options])
    described = describe(given.program, WorkingFolder([output], [session.pool.place(model, setup.load)]), setup.load)
    if output is not None:
        files.check_writable(output)
    session.check(paired(model, tokenizer), setup)

    from cftokens.episodes.host import Host  # `describe` has looked for the server's packages
    from cftokens.episodes.responders import Responders

    loaded = session.pool.get(paired(model, tokenizer), setup.load)
    session.arm(loaded, setup)  # a bad draft is refused before the program starts
    script = Script(described, prompt, datetime.date.today().isoformat(), CallPlan(loaded, overrides))
    with closing(described), Host(Responders(session, setup.load, RIVALS), BATCH_SIZE, keeps_files=True) as host:
        episode = host.run_one(script)
    if not episode.calls:
        raise Error(no_call_message(episode))
    warn_of_unanswered(episode)
    if output is not None:
        episode.save(output)
    return episode
