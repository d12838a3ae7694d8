"""The generate command."""

import cftokens
from cftokens.cli import options as o
from cftokens.cli import prompt_input
from cftokens.cli.output import check_outputs, keep, keeping_partial, note_cut_off, show_json, show_text, text_stream
from cftokens.options.names import DEFAULT_MODEL, LoadOptions
from cftokens.options.settings import Settings


def generate(
    prompt: o.PromptArgument = None,
    *,
    model: o.ModelFlag = DEFAULT_MODEL,
    variant: o.Variant,
    output: o.Output = None,
    json: o.Json = False,
    source: o.Source,
    chat: o.ChatFlags,
    sampling: o.Sampling,
    decoder: o.Decoder,
    log: o.Log = None,
    loading: o.Loading,
) -> None:
    """Generate a text, and keep its trace."""
    Settings().changed(sampling | decoder)
    LoadOptions.of(variant | loading).name(model)
    check_outputs(output, log)
    given = prompt_input.given_prompt(prompt, source, chat)
    asked = prompt_input.ask() if given is None else given
    options = chat | sampling | decoder | variant | loading
    with keeping_partial("" if json else "\n", output):
        trace = cftokens.generate(
            asked, model, on_text=None if json else text_stream(), log=log, progress=True, **options
        )
    if not json:
        show_text("\n")
    keep(trace, copy=output)
    if json:
        show_json(trace.to_dict())
    note_cut_off([trace])
