"""Could this model have written these texts?"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from cftokens.api.keywords import PromptFileKeywords
from cftokens.auditing.auditor import Auditor
from cftokens.auditing.results import Audit
from cftokens.auditing.texts import read_claims
from cftokens.backends.pool import ModelLike, is_name, paired
from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.engine.session import session
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.option_set import OptionSet
from cftokens.options.prompt_file import FileOptions
from cftokens.options.settings import Settings


def audit(
    texts: PathLike | Iterable[Any],
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    rival: ModelLike | list[ModelLike] = None,
    progress: bool = False,
    **options: Unpack[PromptFileKeywords],
) -> Audit:
    """Test whether `model`, with the sampling options given, could have written the texts.

    `texts` is a run, or records with a prompt or `prompt_token_ids`, a `response` or `token_ids`, and perhaps
    `logprobs`. `rival` is a model that may have written them instead, or a list of such models.
    """
    given = OptionSet.parse(options, Settings, ChatOptions, FileOptions)
    setup = session.setup(given)
    if setup.settings.decoder != "plain" or setup.settings.coupling != "step":
        raise InputError("An audit is about the distribution of texts. Drop --decoder, --draft and --coupling.")
    claims, repeats = read_claims(texts, given)
    rivals = rival if isinstance(rival, list) else [rival] * (rival is not None)
    rivals_load = setup.load.without_variant()
    for one in filter(is_name, rivals):
        session.pool.checkpoint(rivals_load.name(str(one)), rivals_load)  # a mistyped name is refused now
    auditor = Auditor(partial(session.pool.get, paired(model, tokenizer), setup.load), claims, progress)
    for one in rivals:
        auditor.add_rival(session.pool.get(one, rivals_load))
    return replace(auditor.result(), repeats=repeats)
