"""Our noise inside `vllm serve --logits-processors cftokens.integrations.vllm:Processor`."""

from cftokens.backends.vllm.processor import Processor as Processor
