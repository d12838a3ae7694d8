"""The routes of OpenAI's and Anthropic's APIs. `cftokens serve` and episodes each put a `Service` behind them.

The Responses API and the Messages API are translations: of a request into a chat completion's, and of its answer back.
"""
