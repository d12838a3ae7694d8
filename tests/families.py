"""Tiny random models in the layout that each family's publisher uses, and the promises to run over them."""

import copy
import warnings

import torch
import toys
import transformers

import cftokens

PROMPTS = ["Tell me a story about the sea. " * 3, "Hi", "Once upon a time, once upon a time"]
_WORDS = 340
_TEXT = {
    **toys.ARCHITECTURES["llama"],
    **{"vocab_size": _WORDS, "num_hidden_layers": 4, "initializer_range": 0.2},
    **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1},
}
_LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_EXPERTS = _ROUTED | {"num_experts": 4}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_LATENT = {
    **{"num_key_value_heads": 4, "head_dim": 8, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    **{"n_routed_experts": 4, **_ROUTED},
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
_STATE = {"n_groups": 1, "chunk_size": 16, "initializer_range": 0.2}
_WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_PER_LAYER = {"vocab_size_per_layer_input": _WORDS, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
_LLAMA4 = {"intermediate_size_mlp": 128, "num_local_experts": 4}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_LONGROPE = {
    **{"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40},
    **{"short_factor": [1.0] * 8, "long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 16.0, 24.0, 32.0]},
}


def _sections(sizes, share=0.5):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
    return {"rope_parameters": rope | {"mrope_section": sizes, "partial_rotary_factor": share}}


def _multimodal(text, vision, **more):
    return {"text_config": _TEXT | text, "vision_config": vision, "eos_token_id": 1, "initializer_range": 0.2, **more}


#: A name is a model type, and after a + what is special about this config.
FAMILIES = {
    **dict.fromkeys(("llama", "qwen3", "ministral3", "phi3", "olmo2", "granite", "smollm3", "glm4"), _TEXT),
    **dict.fromkeys(("gemma3_text", "olmo3"), _TEXT | _WINDOW),
    "qwen3_moe": _TEXT | _EXPERTS,
    "glm4_moe": _TEXT | _ROUTED | {"n_routed_experts": 4},
    "gpt_oss": _TEXT | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _TEXT | _LATENT,
    "deepseek_v32": _TEXT | _LATENT | {"index_topk": 2048, "index_head_dim": 16, "index_n_heads": 2},
    "mistral4": _TEXT | _LATENT | {"head_dim": 16},
    "phi3+longrope": _TEXT
    | {"max_position_embeddings": 512, "original_max_position_embeddings": 40, "rope_parameters": _LONGROPE},
    "llama4_text": _TEXT | _LLAMA4 | {"attention_chunk_size": 8},
    "llama4_text+floor": _TEXT | _LLAMA4 | {"floor_scale": 40},
    "gemma3n_text": _TEXT
    | _WINDOW
    | _PER_LAYER
    | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma3": _multimodal(_WINDOW, _VISION, mm_tokens_per_image=4),
    "gemma4": _multimodal(
        _WINDOW | _PER_LAYER | {"global_head_dim": 32},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "gemma4_unified": _multimodal(_WINDOW | {"global_head_dim": 32}, None),
    "llama4": _multimodal(
        _LLAMA4 | {"attention_chunk_size": 8},
        _VISION | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
    ),
    "mistral3": _multimodal({"model_type": "mistral"}, _VISION | {"model_type": "pixtral", "head_dim": 16}),
    "qwen3_vl": _multimodal(_sections([4, 2, 2], 1.0), _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": _multimodal(_LINEAR | _sections([2, 1, 1]), _QWEN_VISION),
    "qwen3_5_moe": _multimodal(_LINEAR | _SHARED | _sections([2, 1, 1]), _QWEN_VISION),
    "qwen4": _multimodal(
        _LINEAR | _sections([2, 1, 1]) | {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_head_dim": 16}, _QWEN_VISION
    ),
    "qwen3_next": _TEXT | _LINEAR | _SHARED,
    "olmo_hybrid": _TEXT | _LINEAR,
    "lfm2": _TEXT | {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": _TEXT | _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _TEXT
    | _MAMBA
    | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 4, "shared_intermediate_size": 32},
    "mamba2": _STATE
    | {"vocab_size": _WORDS, "hidden_size": 64, "num_heads": 8, "head_dim": 16, "state_size": 16}
    | {"num_hidden_layers": 2, "eos_token_id": 1},
    "nemotron_h": {name: value for name, value in _TEXT.items() if name != "num_hidden_layers"}
    | _STATE
    | {"ssm_state_size": 16, "mamba_num_heads": 8, "mamba_head_dim": 16}
    | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
}


def build(family, **changes):
    """A float32 model whose weights fit bf16, and its tokenizer."""
    config = transformers.AutoConfig.for_model(family.split("+")[0], **copy.deepcopy(FAMILIES[family]) | changes)
    has_images = "text_config" in FAMILIES[family] or family == "mistral4"
    kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    network = kind.from_config(config).eval()
    for weight in network.parameters():
        weight.data = weight.data.bfloat16().float()
    return network, toys.byte_tokenizer()


def promises(family, folder, tokens=24):
    """Which promises hold for a bf16 checkpoint that is loaded by name, and what the model can do."""
    network, tokenizer = build(family)
    model = cftokens.load(toys.saved((copy.deepcopy(network).bfloat16(), tokenizer), folder), device="cpu")

    def ids(**options):
        return [trace.token_ids for trace in toys.batch(model, PROMPTS, range(3), max_new_tokens=tokens, **options)]

    def stock(trace):
        with warnings.catch_warnings(action="ignore"):
            output = network.generate(torch.tensor([trace.prompt_token_ids]), do_sample=False, max_new_tokens=tokens)
        return output[0, len(trace.prompt_token_ids) :].tolist()

    alone = [cftokens.generate(prompt, model, seed=seed, max_new_tokens=tokens) for seed, prompt in enumerate(PROMPTS)]
    greedy = cftokens.generate(PROMPTS[2], model, temperature=0, max_new_tokens=tokens)
    expected = [trace.token_ids for trace in alone]
    held = {
        "batch = single": ids() == ids(batch_size=2) == expected,
        "draft = plain": ids(draft=toys.tiny(), lookahead=2) == ids(draft=model, lookahead=3) == expected,
        "replay": all(cftokens.replay(trace, model).agreement == 1 for trace in alone),
        "greedy = `generate`": greedy.token_ids == stock(greedy),
    }
    return held, model
