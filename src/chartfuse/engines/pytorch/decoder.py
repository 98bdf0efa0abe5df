"""A causal language model in PyTorch, run on one prompt at a time or on concatenated prompts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, ClassVar, override

import torch
from torch import Tensor, nn

from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.hub_kernels import get_dequantization_options
from chartfuse.engines.prompt import Prompt, get_shared_prefix_length
from chartfuse.engines.pytorch.attention import (
    AttentionLayout,
    PackedSequences,
    PrefixCache,
    register_attention,
)
from chartfuse.engines.pytorch.devices import select_device, select_dtype
from chartfuse.engines.pytorch.parallel import map_across_cores

PACKED_ARCHITECTURES = (
    "cohere", "cohere2", "gemma", "gemma3_text", "glm4", "granite", "llama", "ministral",
    "ministral3", "mistral", "mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe",
    "smollm3",
)  # fmt: skip
"""The model types whose tokens interact only through standard attention. Any other state, such as a
recurrence or a convolution, would leak between concatenated prompts."""
_LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")
_TOKENS_PER_PASS = {"cuda": 8192}
_DEFAULT_TOKENS_PER_PASS = 1024


class Decoder(nn.Module):
    """The frozen transformers `model`, of any architecture, run by its own forward pass."""

    _is_thread_safe: ClassVar[bool] = False
    """Some architectures keep a sequence's state in their modules."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Llama 4's `get_decoder` returns the model with its output layer.
        body = model.get_decoder()
        self.body = getattr(body, "model", body)
        if not hasattr(self.body, "layers"):  # GPT-2 and Falcon call them `h`, and MPT `blocks`.
            children = self.body.children()
            self.body.layers = next(child for child in children if isinstance(child, nn.ModuleList))
        self.head: nn.Module = model.get_output_embeddings()
        self.requires_grad_(False).eval()

    @staticmethod
    def load(files: ModelFiles, precision: str = "auto", **options: Any) -> "Decoder":
        """Load the model in `files` in `precision`, passing `options` to `from_pretrained`."""
        return create_decoder(load_model(files, precision, **options))

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.body.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The data type of the weights."""
        return self.body.get_input_embeddings().weight.dtype

    def create_tensor(self, values: Sequence[Any]) -> Tensor:
        """Return `values` as a tensor on the model's device."""
        return torch.tensor(values, device=self.device)

    def embed_ids(self, ids: Sequence[int]) -> Tensor:
        """Return the input embedding of each token in `ids`."""
        return self.body.get_input_embeddings()(self.create_tensor(ids))

    def embed_prompts(self, prompts: Sequence[Prompt], skip_count: int = 0) -> Tensor:
        """Return the concatenated embeddings of `prompts`, with their images inserted.

        The first `skip_count` tokens of each prompt are omitted.
        """
        embedded = self.embed_ids(
            [token for prompt in prompts for token in prompt.ids[skip_count:]]
        )
        offset = -skip_count
        for prompt in prompts:
            for image in prompt.images:
                start = offset + image.start
                embedded[start : start + len(image.tokens)] = torch.tensor(image.tokens)
            offset += len(prompt.ids) - skip_count
        return embedded

    def build_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        """Return the arguments of `model` for `prompt`, as a batch of one."""
        if prompt.images:
            return {"inputs_embeds": self.embed_prompts([prompt])[None]}
        # Embeddings alone are insufficient for Gemma 4, which looks up the IDs in every layer.
        return {"input_ids": self.create_tensor([prompt.ids])}

    def forward(self, embedded: Tensor, layout: PackedSequences) -> Tensor:
        """Return the final hidden state of each token of `embedded`, arranged as in `layout`."""
        return torch.cat(
            [
                self.body(**self.build_inputs(prompt), use_cache=False).last_hidden_state[0]
                for prompt in layout.prompts
            ]
        )

    def split_batches(self, lengths: Sequence[int]) -> Iterator[slice]:
        """Yield consecutive slices of `lengths`, each within the token budget of a forward pass."""
        budget = _TOKENS_PER_PASS.get(self.device.type, _DEFAULT_TOKENS_PER_PASS)
        start = token_count = 0
        for index, length in enumerate(lengths):
            if token_count and token_count + length > budget:
                yield slice(start, index)
                start, token_count = index, 0
            token_count += length
        if token_count:
            yield slice(start, len(lengths))

    def map_batches[T](
        self, function: Callable[[slice], T], lengths: Sequence[int]
    ) -> Iterator[tuple[slice, T]]:
        """Return each batch of `split_batches(lengths)` with its result of `function`.

        No gradients are computed. On a CPU with enough batches, each core runs its own batch.
        """
        batches = list(self.split_batches(lengths))
        is_parallel = (
            self._is_thread_safe
            and self.device.type == "cpu"
            and len(batches) >= 2 * torch.get_num_threads()
        )
        results = (map_across_cores if is_parallel else map)(
            torch.inference_mode()(function), batches
        )
        return zip(batches, results, strict=True)

    def compute_next_token_logits(
        self, prompts: Sequence[Prompt], token_ids: Sequence[int]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Return each batch of `prompts` as a slice, with the next-token logits of `token_ids`."""

        def compute_logits(prompt: Prompt) -> Tensor:
            output = self.model(**self.build_inputs(prompt), use_cache=False, logits_to_keep=1)
            return output.logits[0, -1, list(token_ids)].float().cpu()

        return self.map_batches(
            lambda batch: torch.stack([*map(compute_logits, prompts[batch])]),
            [len(prompt.ids) for prompt in prompts],
        )


class PackedDecoder(Decoder):
    """A `Decoder` that runs concatenated prompts in one pass, and their common prefixes once."""

    _is_thread_safe = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.body.set_attn_implementation(register_attention())
        del self.model  # This frees the image encoder of a multimodal model.

    @override
    def forward(self, embedded: Tensor, layout: AttentionLayout) -> Tensor:
        """Return the final hidden state of each token of `embedded`, arranged as in `layout`."""
        return self.body(
            inputs_embeds=embedded[None],
            position_ids=layout.positions[None].to(self.device),
            use_cache=False,
            layout=layout,
        ).last_hidden_state[0]

    def compute_prefix(self, prompts: Sequence[Prompt]) -> PrefixCache:
        """Compute the keys and values of the common prefix of `prompts`."""
        prefix = PrefixCache(get_shared_prefix_length(prompts))
        if prefix.length:
            prefix_prompts = [Prompt(prompts[0].ids[: prefix.length])]
            self(
                self.embed_prompts(prefix_prompts), PackedSequences(prefix_prompts, kv_store=prefix)
            )
        return prefix

    @override
    def compute_next_token_logits(
        self, prompts: Sequence[Prompt], token_ids: Sequence[int]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Return each batch of `prompts` as a slice, with the next-token logits of `token_ids`.

        A prompt reuses the leading tokens that it has in common with the previous one.
        """
        with torch.inference_mode():
            prefix = self.compute_prefix(prompts)
        shared_lengths = [prefix.length]
        shared_lengths += (get_shared_prefix_length(pair) for pair in pairwise(prompts))

        def compute_logits(batch: slice) -> Tensor:
            starts = [prefix.length, *shared_lengths[batch][1:]]
            layout = PackedSequences(prompts[batch], prefix, shared_lengths=starts)
            pairs = zip(prompts[batch], starts, strict=True)
            embedded = torch.cat([self.embed_prompts([prompt], start) for prompt, start in pairs])
            states = self(embedded, layout)[layout.last_indices]
            return self._scale_logits(self.head(states)[:, list(token_ids)].float()).cpu()

        pairs = zip(prompts, shared_lengths, strict=True)
        return self.map_batches(
            compute_logits, [len(prompt.ids) - start for prompt, start in pairs]
        )

    def _scale_logits(self, logits: Tensor) -> Tensor:
        """Apply what the architecture's own forward pass does after its output layer."""
        config = self.body.config
        logits = logits * (getattr(config, "logit_scale", None) or 1)
        logits = logits / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits


def load_model(files: ModelFiles, precision: str = "auto", **options: Any) -> Any:
    """Load the transformers model in `files` in `precision`, with `from_pretrained`'s `options`."""
    from transformers.models.auto import modeling_auto as auto

    config, device = files.read_json("config.json"), select_device()
    # Some multimodal models, such as Mistral 3, have no class for text alone.
    needs_multimodal_class = config.get("model_type") in (
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
        - auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    )
    return files.load(
        auto.AutoModelForImageTextToText if needs_multimodal_class else auto.AutoModelForCausalLM,
        dtype=select_dtype(device, precision),
        device_map=device,
        **options | get_dequantization_options(config),
    )


def can_pack(model: Any) -> bool:
    """Return whether the transformers `model` gives concatenated prompts their own results."""
    config = model.config.get_text_config()
    # Such a rotary embedding would depend on the longest prompt of the batch.
    rope_parameters = str(getattr(config, "rope_parameters", ""))
    return config.model_type in PACKED_ARCHITECTURES and not any(
        rope_type in rope_parameters for rope_type in _LENGTH_DEPENDENT_ROPE_TYPES
    )


def create_decoder(model: Any) -> Decoder:
    """Return the transformers `model` as a `PackedDecoder` if that is exact, else a `Decoder`."""
    return (PackedDecoder if can_pack(model) else Decoder)(model)


def get_head_width(config: Any) -> int:
    """Return the dimension of an attention head in the transformers configuration `config`."""
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)
