"""`cftokens serve`: some models behind OpenAI's routes."""
