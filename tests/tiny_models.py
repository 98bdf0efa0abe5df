"""Small models with random weights, of the architectures that the presets name."""

import torch
import transformers as hf
from jinja2 import Environment, PackageLoader
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = ["<pad>", "<|im_start|>", "<|im_end|>", "<boi>", "<eoi>", "<soft_image>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<boi>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    # Large enough that the next token depends on the whole prompt.
    "initializer_range": 0.2,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {
    "tie_word_embeddings": False,
    "head_dim": 32,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
DECODERS = {
    "llama": (hf.LlamaConfig, {"tie_word_embeddings": True}),
    "llama3": (hf.LlamaConfig, {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": (hf.Qwen2Config, {}),
    "qwen3": (hf.Qwen3Config, {"head_dim": 32}),
    "gemma3": (hf.Gemma3TextConfig, GEMMA),
}
UNPACKED_DECODERS = {
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma4_text": {
        **GEMMA,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 768,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 2.0,
    },
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "sliding_window": 24},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 32,
        "logits_scaling": 8.0,
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "llama4_text": {
        "head_dim": 16,
        "num_local_experts": 2,
        "intermediate_size_mlp": 64,
        "attention_chunk_size": 24,
        "no_rope_layer_interval": 2,
    },
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
"""The options of each model type that needs transformers' own forward pass."""


def create_model(model_type, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **{"vocab_size": 768} | SHAPE | options)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def create_tokenizer(**options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # The templates are loaded directly, because `agents.prompts` imports Polars.
    loader = PackageLoader("chartfuse.agents", "templates/en")
    templates = Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    names = ("text", "measurements", "aggregator")
    texts = [templates.get_template(f"{name}.jinja").render().strip() for name in names]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=768,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<pad>",
        chat_template=TEMPLATE,
        **options,
    )


def save_decoder(directory, architecture):
    config, extra = DECODERS[architecture]
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config(vocab_size=768, **SHAPE, **extra))
    model.save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)


def save_vision_model(directory):
    """Gemma 3 with vision, as MedGemma is: 32-pixel images, 4 tokens each."""
    vision_shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = hf.Gemma3Config(
        text_config={"vocab_size": 768, **SHAPE, **GEMMA},
        vision_config={**vision_shape, "num_attention_heads": 2, "image_size": 32, "patch_size": 8},
        tie_word_embeddings=False,
        mm_tokens_per_image=4,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    torch.manual_seed(0)
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    model.save_pretrained(directory)
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft_image>"}
    hf.Gemma3Processor(
        hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        create_tokenizer(extra_special_tokens=names),
        chat_template=TEMPLATE,
        image_seq_length=4,
    ).save_pretrained(directory)
    return str(directory)
