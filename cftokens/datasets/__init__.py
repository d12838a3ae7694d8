"""Files of prompts, read into typed records."""
