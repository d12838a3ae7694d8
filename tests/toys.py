"""Tiny tokenizers and models, built on the spot."""

import dataclasses
import gc
import itertools
import math
from collections import Counter

import torch
import transformers
from scipy import stats
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import cftokens
from cftokens.engine.generation import generate
from cftokens.engine.session import session
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt

CORPUS = [
    "Once upon a time Lyra met the captain, and the captain told her a story about the sea.",
    "Tell me a story. Maeve said that the ship was old, and that the storm was near.",
    "Name: Lyra. Age: 31. Income: 500. system user assistant",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|turn|>"]


def _wrap(backend, template=TEMPLATE):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def byte_tokenizer(template=TEMPLATE):
    """Byte-level BPE, as in GPT-2 and Llama 3."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return _wrap(backend, template)


def piece_tokenizer():
    """SentencePiece with byte fallback, as in Mistral: `a` and `<0x61>` are twins."""
    words = sorted({"▁" + word.strip(".,:") for line in CORPUS for word in line.split()})
    letters = sorted(set("".join(words)))
    vocabulary = [(token, 0.0) for token in SPECIAL] + [(f"<0x{byte:02X}>", -20.0) for byte in range(256)]
    vocabulary += [(letter, -8.0) for letter in letters] + [(word, -2.0) for word in words]
    backend = Tokenizer(models.Unigram(vocabulary, unk_id=0, byte_fallback=True))
    backend.add_special_tokens(SPECIAL)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(stages)
    return _wrap(backend)


_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 16}
ARCHITECTURES = {
    "llama": _GROUPED,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 160},
    "opt": {"hidden_size": 64, "ffn_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "init_std": 0.2},
    "mistral": {**_GROUPED, "sliding_window": 5},
    "gemma2": {**_GROUPED, "sliding_window": 5},
    "qwen2": _GROUPED,
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.2, "decoder_start_token_id": 0},
}


def tiny(kind="llama", tokenizer=None, seed=0, **changes):
    """A random-weight model and its tokenizer. The weights are large enough for context to matter."""
    tokenizer = tokenizer or byte_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 1}
    options = {"vocab_size": len(tokenizer), "initializer_range": 0.2, **ids, **ARCHITECTURES[kind], **changes}
    config = transformers.AutoConfig.for_model(kind, **options)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    return auto.from_config(config).eval(), tokenizer


def perturbed(kind="llama", amount=0.05, **changes):
    """A near copy of `tiny(kind)`, which agrees with it on some tokens only."""
    model, tokenizer = tiny(kind, **changes)
    with torch.no_grad():
        for weight in model.parameters():
            weight += amount * weight.std().nan_to_num() * torch.randn_like(weight)
    return model, tokenizer


def scripted(*pieces, template=TEMPLATE, special=()):
    """A model that writes these pieces, which must all differ, and stops. `special` are control tokens."""
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens([piece for piece in pieces if piece not in tokenizer.get_vocab()])
    tokens = tokenizer.convert_tokens_to_ids(list(pieces))
    following = torch.full((len(tokenizer),), tokens[0])
    following[tokens] = torch.tensor([*tokens[1:], tokenizer.eos_token_id])
    logits = 40.0 * torch.nn.functional.one_hot(following, len(tokenizer))
    return Chain(logits, [tokenizer.eos_token_id]), tokenizer


def coin(first, second, template=TEMPLATE):
    """A model that writes one of two pieces, each half of the time, and stops."""
    model, tokenizer = scripted(first, second, template=template)
    tokens = tokenizer.convert_tokens_to_ids([first, second])
    logits = model.table.weight
    logits[:] = 0
    logits[:, tokens] = 40
    logits[tokens] = 40.0 * torch.nn.functional.one_hot(torch.tensor(tokenizer.eos_token_id), len(tokenizer))
    return model, tokenizer


def sayer(piece, template=TEMPLATE):
    """A Llama that writes one piece and stops. Unlike a chain, it can be saved."""
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens([piece])
    model = tiny(tokenizer=tokenizer)[0].requires_grad_(False)
    states, head = model.model.embed_tokens.weight, model.lm_head.weight
    for weight in (*model.model.layers.parameters(), states, head):
        weight.zero_()
    states[:-1, 0] = states[-1, 1] = 1
    head[-1, 0] = head[tokenizer.eos_token_id, 1] = 5
    return model, tokenizer


def reacting(*stages):
    """A model whose reply depends on its prompt. Each stage is a text to look for, and replies to toss a coin between.

    The last stage whose text is in the prompt counts.
    """
    tokenizer = byte_tokenizer()
    replies = list(dict.fromkeys(reply for _, own in stages for reply in own))
    tokenizer.add_tokens(replies)
    return Reacting(tokenizer, stages), tokenizer


def different_prompts(count):
    """For a chain, which knows two letters and looks only at the last."""
    return [f"{number:b}".replace("0", "a").replace("1", "b") + "b" for number in range(count)]


def saved(pair, folder):
    for part in pair:
        part.save_pretrained(folder)
    return str(folder)


class Chain(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A model whose logits depend on the last token alone, so that its every text can be enumerated."""

    config_class = transformers.GPT2Config

    def __init__(self, logits, stop_ids):
        super().__init__(transformers.GPT2Config(vocab_size=len(logits), bos_token_id=None, eos_token_id=stop_ids))
        self.table = torch.nn.Embedding.from_pretrained(logits)
        self.eval()

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids, position_ids=None, **_):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.table(input_ids))


class Reacting(Chain):
    """It keeps no cache, so each pass gives it the whole text."""

    def __init__(self, tokenizer, stages):
        super().__init__(torch.zeros(len(tokenizer), 1), [tokenizer.eos_token_id])
        self.config.vocab_size, self.config.n_positions = len(tokenizer), 2**16
        self.tokenizer, self.stages = tokenizer, stages

    def forward(self, input_ids, position_ids=None, logits_to_keep=0, **_):
        ids_of = self.tokenizer.convert_tokens_to_ids
        every = {ids_of(reply) for _, replies in self.stages for reply in replies}
        logits = torch.zeros(len(input_ids), logits_to_keep or input_ids.shape[1], len(self.tokenizer))
        for row, ids in enumerate(input_ids.tolist()):
            for back in range(1, logits.shape[1] + 1):
                before = ids[: len(ids) - back + 1]
                text = self.tokenizer.decode(before)
                replies = next((own for cue, own in reversed(self.stages) if cue in text), [])
                logits[row, -back, self.tokenizer.eos_token_id if before[-1] in every else ids_of(list(replies))] = 40
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)


#: Two stop tokens, and two ids for the byte `a`.
CHAIN_TOKENS = ["</s>", "<end>", "a", "<0x61>", "b"]


def chain(seed=0, tokens=CHAIN_TOKENS, spread=0.8, logits=None):
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    stop_ids = [i for i, token in enumerate(tokens) if token in ("</s>", "<end>")]
    if logits is None:
        logits = spread * torch.randn(len(tokens), len(tokens), generator=torch.Generator().manual_seed(seed))
        logits[:, stop_ids] -= 0.7
    return Chain(logits, stop_ids), tokenizer


def enumerated(pair, length, weight, prompt="b"):
    """Every text of up to `length` tokens with its probability. `weight` maps logits to each token's factor."""
    model, tokenizer = pair
    factors = [weight(row.double()).tolist() for row in model.table.weight]
    law, open_texts = {}, {(): 1.0}
    for _ in range(length):
        longer = {}
        for (text, mass), token in itertools.product(open_texts.items(), range(len(factors))):
            last = text[-1] if text else tokenizer.encode(prompt)[-1]
            (law if token in model.config.eos_token_id else longer)[(*text, token)] = mass * factors[last][token]
        open_texts = longer
    total = math.fsum([*law.values(), *open_texts.values()])
    return {text: mass / total for text, mass in (law | open_texts).items() if mass}


def fit(samples, law):
    """The p-value of a chi-squared test that `samples` come from `law`. Rare outcomes are pooled."""
    counts = Counter(samples)
    if counts.keys() - law.keys():
        return 0.0
    total = counts.total()
    common = [outcome for outcome, chance in law.items() if chance * total >= 8]
    observed, expected = [counts[o] for o in common], [law[o] * total for o in common]
    if len(common) < len(law):
        observed, expected = [*observed, total - sum(observed)], [*expected, max(total - sum(expected), 1e-9)]
    return stats.chisquare(observed, expected).pvalue


def arm(model, **options):
    return session.arm(cftokens.load(model), session.setup(OptionSet.parse(options, Settings)), rivals=1)


def in_order(requests, batch_size=None):
    return [trace for _, trace in sorted(generate(requests, batch_size or len(requests)), key=lambda pair: pair[0])]


def batch(model, prompts, seeds, batch_size=None, **options):
    """Traces from one batch, in the order of the prompts."""
    made = arm(model, **options)
    requests = {prompt: made.request(Prompt.of(prompt)) for prompt in set(prompts)}
    pairs = zip(prompts, seeds, strict=True)
    return in_order([dataclasses.replace(requests[prompt], seed=seed) for prompt, seed in pairs], batch_size)


def sampled(model, count, **options):
    """The token ids of `count` texts, with the seeds 0, 1, 2 and so on."""
    return [tuple(trace.token_ids) for trace in batch(model, ["b"] * count, range(count), 256, **options)]


def passes(network):
    """A list that gets the rows and the tokens of each pass."""
    shapes = []
    network.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def exact_distribution(pair, prompt, max_new_tokens, stop=(), **options):
    """Each output of a chain, as (token ids, text), with its probability. It uses transformers' own processors."""
    network, tokenizer = pair
    start, ends, law = tokenizer.encode(prompt), network.config.eos_token_id, {}

    def grow(tokens, mass):
        text = tokenizer.decode([token for token in tokens if token not in ends]).replace(" ", "")
        cut = min((text.index(one) for one in stop if one in text), default=None)
        if tokens and (tokens[-1] in ends or cut is not None or len(tokens) == max_new_tokens):
            law[tuple(tokens), text[:cut]] = mass
            return
        for token, chance in enumerate(next_distribution(network, start, tokens, **options).tolist()):
            if chance:
                grow([*tokens, token], mass * chance)

    grow([], 1.0)
    return law


def next_distribution(network, start, tokens, temperature=0.7, top_k=0, repetition_penalty=1.0, presence_penalty=0):
    ids, logits = torch.tensor([start + tokens]), network.table.weight[(start + tokens)[-1]].double()[None]
    logits = transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))(ids, logits)
    logits[0, list(set(tokens))] -= presence_penalty
    logits = transformers.TopKLogitsWarper(top_k or len(logits[0]))(ids, logits / temperature)
    return logits[0].softmax(0)


def left_behind(kind, model):
    """How many objects of a kind a finished batch leaves in memory, if the garbage collector does not run."""

    def count():
        return sum(type(one) is kind for one in gc.get_objects())

    gc.collect()
    before = count()
    gc.disable()
    try:
        batch(model, ["Hi", "Tell me a story."], [0, 1], max_new_tokens=4)
        return count() - before
    finally:
        gc.enable()
