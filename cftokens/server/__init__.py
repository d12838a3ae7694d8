"""OpenAI's API, for `cftokens serve` and for episodes, and the port and checks that the explorer shares."""
