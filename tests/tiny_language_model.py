"""Causal language models with random weights, small enough to train in a test."""

import sys
from contextlib import redirect_stdout

import torch
from support import read_clinc_rows
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

END_OF_TEXT = "<|endoftext|>"
CONTEXT_LENGTH = 128


def write_tiny_language_model(directory, architecture="gpt2", seed=0):
    """Write a model and a byte-level tokenizer of 600 tokens to `directory`, and return it.

    GPT-2 has tied embeddings and one special token. Llama has neither, and unused output rows.
    """
    special_tokens = [END_OF_TEXT] if architecture == "gpt2" else ["<s>", END_OF_TEXT]
    backend = ByteLevelBPETokenizer()
    texts = [f" {text}" for text, _ in read_clinc_rows(every=30)]
    backend.train_from_iterator(texts, 600, show_progress=False, special_tokens=special_tokens)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, bos_token=special_tokens[0], eos_token=END_OF_TEXT
    )
    token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    if architecture == "gpt2":
        config = GPT2Config(
            vocab_size=600, n_positions=CONTEXT_LENGTH, n_embd=16, n_layer=2, n_head=2, **token_ids
        )
    else:
        config = LlamaConfig(
            vocab_size=608,
            max_position_embeddings=CONTEXT_LENGTH,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            tie_word_embeddings=False,
            **token_ids,
        )
    # save_pretrained imports DeepSpeed, whose log would mix with a command's --json output.
    with torch.random.fork_rng(devices=[]), redirect_stdout(sys.__stderr__):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
