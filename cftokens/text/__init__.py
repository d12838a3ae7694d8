"""Text as a model reads and writes it: prompts, tokens, chat templates, replies and grammars."""
