"""Saves tiny random models with transformers, and compares two folders by their logits."""

import json
import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = "the cat sat on a mat".split()


def save(single, sharded):
    torch.manual_seed(1)
    model = LlamaForCausalLM(LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, initializer_range=0.1, tie_word_embeddings=True,
    ))
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="the"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for folder, shard_size in (single, "1GB"), (sharded, "30KB"):
        model.save_pretrained(folder, max_shard_size=shard_size)
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def logits(model, folder):
    ids = AutoTokenizer.from_pretrained(folder)(" ".join(WORDS), return_tensors="pt").input_ids
    with torch.no_grad():
        return model.float()(ids).logits


def compare(original, exported, dtype, variant):
    model, info = AutoModelForCausalLM.from_pretrained(exported, variant=variant or None, dtype="auto", output_loading_info=True)
    assert not any(info.values()), info
    assert model.dtype == getattr(torch, dtype), model.dtype
    got = logits(model, exported)

    # With its weights rounded by PyTorch, the original must give the very same logits.
    reference = AutoModelForCausalLM.from_pretrained(original)
    exact = logits(reference, original)
    for p in reference.parameters():
        p.data = p.data.to(getattr(torch, dtype))
    assert torch.equal(got, logits(reference, original)), exported
    error = (got - exact).abs().max() / exact.abs().max()
    assert error <= 4 * torch.finfo(getattr(torch, dtype)).eps, (exported, error)


for job in json.loads(sys.argv[1]):
    {"save": save, "compare": compare}[job[0]](*job[1:])
