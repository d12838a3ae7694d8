"""Reading prompts with keywords, as the public functions do."""

from cftokens.datasets import prompts
from cftokens.options.prompt_file import FileOptions


def read_prompts(source, /, **options):
    return prompts.read_prompts(source, FileOptions.of(options))
