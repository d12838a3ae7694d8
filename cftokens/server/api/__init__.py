"""OpenAI's HTTP interface, for `cftokens serve` and for episodes.

`routes` reads a request into a `Call`, and hands it to a `Service`. The service has a `ServedModel` turn the call into
the engine's requests, and reports their progress as an `Answer`. `responses` writes that in OpenAI's form.
"""
