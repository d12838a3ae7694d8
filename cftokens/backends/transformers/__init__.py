"""Models run by transformers."""

from transformers import LogitsProcessor as LogitsProcessor
