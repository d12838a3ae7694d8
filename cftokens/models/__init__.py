"""Loading models, encoding prompts, and one batched interface to logits."""
