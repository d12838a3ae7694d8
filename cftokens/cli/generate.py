"""The generate command."""

import cftokens
from cftokens.cli import options as o
from cftokens.cli import prompt_input as asking
from cftokens.cli.output import check_outputs, keep, keeping_partial, note, show_json, show_text
from cftokens.core.names import DEFAULT_MODEL, with_variant
from cftokens.core.settings import Settings


def generate(
    prompt: o.PromptArgument = None,
    *,
    model: o.Model = DEFAULT_MODEL,
    variant: o.Variant,
    output: o.Output = None,
    json: o.Json = False,
    source: o.Source,
    chat: o.Chat,
    sampling: o.Sampling,
    decoder: o.Decoder,
    log: o.Log = None,
    machine: o.Machine,
) -> None:
    """Generate a text, and keep its trace."""
    Settings().changed(sampling | decoder)
    name = with_variant(model, variant.get("quantize"), variant.get("dtype"))
    check_outputs(output, log)
    given = asking.given_prompt(prompt, source)
    asked = asking.ask() if given is None else given
    options = chat | sampling | decoder | machine
    with keeping_partial("" if json else "\n", output):
        trace = cftokens.generate(asked, name, on_text=None if json else show_text, log=log, progress=True, **options)
    if not json:
        show_text("\n")
    keep(trace, copy=output)
    if json:
        show_json(trace.to_dict())
    if trace.finish_reason == "context":
        note("The text ends at the model's context limit.")
