"""A Hugging Face causal language model as the decoder of TA-VAE or the generator of CTERM-GAN.

Its *decoder ids* are PAD, START, END and UNKNOWN, followed by all of the tokenizer's ids. Batches,
the sampled softmax and decoding therefore treat subwords exactly as they treat words.
"""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.data.vocabulary import END, PAD, SPECIAL_TOKENS, START, UNKNOWN
from tavae_dist.errors import InputError
from tavae_dist.nn.decoding import DecoderState, DecoderStep
from tavae_dist.nn.language_model import (
    KeyValueCache,
    add_lora_adapters,
    build_stateless_cache,
    list_transformer_blocks,
    load_language_model,
    load_tokenizer,
)
from tavae_dist.nn.output import OutputLayer
from tavae_dist.nn.precision import use_autocast
from tavae_dist.nn.topic_conditioning import TopicConditioning

SUBWORD_OFFSET = len(SPECIAL_TOKENS)  # a decoder id minus the tokenizer's id
_MASKED_LOGIT = -1e4  # finite, so that differences of logits are defined
_DEFAULT_CONTEXT_LENGTH = 4096  # for a model without position embeddings


class PretrainedDecoder(nn.Module):
    """p(x | z), for `z` (batch_size, latent_size + topic_count).

    Its `state_dict` has each trainable tensor once, and no frozen one: `directory` has those.
    """

    # The decoder tokens of the longest training sentence, including END.
    longest_sequence: Tensor

    def __init__(
        self, directory: Path, config: DecoderConfig, latent_size: int, topic_count: int
    ) -> None:
        super().__init__()
        self.tokenizer = load_tokenizer(directory)
        language_model = load_language_model(directory)
        self.learning_rate_scale = config.pretrained_learning_rate_scale
        self.trains_all_weights = not config.lora_rank
        if config.lora_rank:
            add_lora_adapters(language_model, config.lora_rank)
        self.body: Any = language_model.base_model  # the model without its output layer
        head: Any = language_model.get_output_embeddings()
        _check_architecture(language_model, config)
        self.output = self._adopt_embeddings(head)
        self.conditioning = TopicConditioning(
            latent_size, topic_count, config.prefix_tokens, self.embedding.weight, head.weight
        )
        context_length = getattr(self.body.config, "max_position_embeddings", None)
        # The maximum number of predicted tokens, including END.
        self.context_length: int = (
            context_length or _DEFAULT_CONTEXT_LENGTH
        ) - self.conditioning.prefix_length
        self.register_buffer("longest_sequence", torch.tensor(self.context_length))
        self.max_sequence_length = self.context_length  # `longest_sequence`, on the host

        stored_names = {name for name, x in self.named_parameters() if x.requires_grad}
        self._omitted_names = self.state_dict().keys() - stored_names - {"longest_sequence"}
        self._loading_prefix = ""
        self.register_state_dict_post_hook(_remove_omitted_tensors)
        self.register_load_state_dict_pre_hook(_record_loading_prefix)
        self.register_load_state_dict_post_hook(_finish_loading)

    @property
    def embedding(self) -> nn.Embedding:
        return self.body.get_input_embeddings()

    @property
    def blocks(self) -> list[nn.Module]:
        """The transformer blocks. Their parameters are used only inside their own `forward`."""
        return list_transformer_blocks(self.body)

    @property
    def cache_bytes_per_token(self) -> int:
        """An upper bound on the size of the attention cache, for each token of a sentence."""
        return 2 * self.body.config.num_hidden_layers * self.output.weight[0].nbytes

    def list_finetuned_parameters(self) -> list[nn.Parameter]:
        """Return the pretrained weights that are trained, at `learning_rate_scale`."""
        if not self.trains_all_weights:
            return []
        return list(
            dict.fromkeys([*self.body.parameters(), cast(nn.Parameter, self.output.weight)])
        )

    def set_max_sequence_length(self, length: int) -> None:
        self.longest_sequence.fill_(length)
        self.max_sequence_length = length

    def forward(self, embedded: Tensor, z: Tensor) -> Tensor:
        """Return the hidden states (batch_size, sequence_length, hidden_size).

        `embedded` has that shape too, starts with START, and is padded on the right.
        """
        inputs = self.conditioning.insert_prefix(embedded, z)
        output = self._run_body(inputs, z, cache=build_stateless_cache(self.body), use_cache=False)
        return output.last_hidden_state[:, self.conditioning.prefix_length :].to(embedded.dtype)

    def compute_output_features(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the output layer's input. `hidden` and `z` have one row for each token."""
        return self.conditioning.shift_features(hidden, z)

    def start_decoding(self, z: Tensor) -> tuple[DecoderStep, DecoderState]:
        def decode_step(token_ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            active_z, key_values = state
            embedded = self.embedding(token_ids)[:, None]
            if key_values.cache is None:
                embedded = self.conditioning.insert_prefix(embedded, active_z)
            output = self._run_body(embedded, active_z, cache=key_values.cache, use_cache=True)
            key_values.cache = output.cache
            hidden = output.last_hidden_state[:, -1].to(embedded.dtype)
            return self.compute_output_features(hidden, active_z), state

        return decode_step, (z, KeyValueCache())

    def _run_body(self, embedded: Tensor, z: Tensor, **cache_arguments: Any) -> Any:
        inputs = embedded + self.conditioning.compute_input_shift(z)
        with use_autocast(inputs.device):
            return self.body(inputs_embeds=inputs, **cache_arguments)

    def _adopt_embeddings(self, head: nn.Linear) -> OutputLayer:
        """Index the input embeddings by decoder id, and return the output layer that matches."""
        tokenizer = self.tokenizer
        end_id = tokenizer.eos_token_id
        start_id = end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        # A model may have more rows than its tokenizer has tokens, or lack the last added tokens.
        subword_count = min(len(tokenizer), len(head.weight))
        rows = torch.tensor([end_id, start_id, end_id, end_id, *range(subword_count)])

        def select_rows(weight: Tensor) -> nn.Parameter:
            return nn.Parameter(weight.detach()[rows], self.trains_all_weights)

        is_tied = head.weight is self.embedding.weight
        self.embedding.weight = select_rows(self.embedding.weight)
        self.embedding.num_embeddings, self.embedding.padding_idx = len(rows), None
        output = OutputLayer(head.in_features, len(rows), device="meta")
        output.weight = self.embedding.weight if is_tied else select_rows(head.weight)
        bias = torch.zeros(len(rows)) if head.bias is None else head.bias.detach()[rows]
        special_ids = {
            *tokenizer.all_special_ids,
            *(index for index, token in tokenizer.added_tokens_decoder.items() if token.special),
        }
        masked_ids = [index + SUBWORD_OFFSET for index in special_ids if index < subword_count]
        bias[[PAD, START, UNKNOWN, *masked_ids]] = _MASKED_LOGIT
        assert END not in masked_ids
        output.bias = nn.Parameter(bias, requires_grad=False)
        return output


@torch.no_grad()
def _check_architecture(language_model: Any, config: DecoderConfig) -> None:
    """Raise `InputError` unless the model is causal, and its logits are linear in its output."""
    token_ids = torch.tensor([[5, 6], [5, 7]])
    logits = language_model(token_ids).logits
    embedded = language_model.get_input_embeddings()(token_ids)
    output = language_model.base_model(inputs_embeds=embedded, use_cache=True)
    linear_logits = language_model.get_output_embeddings()(output.last_hidden_state)
    if not torch.allclose(logits[0, 0], logits[1, 0], atol=1e-3) or not output.get("cache"):
        problem = "it is not a causal language model with a decoding cache"
    elif not torch.allclose(logits, linear_logits, atol=1e-3):
        problem = "it transforms its hidden states or logits outside of its output layer"
    else:
        return
    raise InputError(
        f"model.pretrained={config.pretrained} cannot be a decoder, because {problem}. Use a model "
        "such as GPT-2, SmolLM2, Llama or Qwen."
    )


def _remove_omitted_tensors(
    decoder: PretrainedDecoder, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    for name in decoder._omitted_names:
        del state_dict[prefix + name]


def _record_loading_prefix(
    decoder: PretrainedDecoder, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    decoder._loading_prefix = prefix


def _finish_loading(decoder: PretrainedDecoder, incompatible_keys: Any) -> None:
    omitted_keys = {decoder._loading_prefix + name for name in decoder._omitted_names}
    missing_keys = incompatible_keys.missing_keys
    missing_keys[:] = [key for key in missing_keys if key not in omitted_keys]
    decoder.max_sequence_length = int(decoder.longest_sequence)
