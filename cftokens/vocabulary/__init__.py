"""What tokens are, apart from any one tokenizer: bytes, entries and the joint vocabulary."""
