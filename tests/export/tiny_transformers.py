"""Generating models with random weights, which are large enough for a wrong mask or position to show."""

import transformers

TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TOKENS | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "initializer_range": 0.2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2}
BOTH = TOKENS | {"d_model": 32, "decoder_start_token_id": 1, "init_std": 0.2}
for side in "encoder", "decoder":
    BOTH |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, tie_word_embeddings=True))


def qwen2():
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**DECODER))


def mistral():
    return transformers.MistralForCausalLM(transformers.MistralConfig(**DECODER, sliding_window=4))


def gpt2():
    config = transformers.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=4, initializer_range=0.2)
    return transformers.GPT2LMHeadModel(config)


def mamba():
    return transformers.MambaForCausalLM(transformers.MambaConfig(**TOKENS, hidden_size=32, num_hidden_layers=1))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=1))


def bart():
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**BOTH))


def whisper():
    config = transformers.WhisperConfig(**BOTH, num_mel_bins=8, max_source_positions=10, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config)
