"""Tiny random language models, each saved with a tokenizer of its family's kind."""

import json
import random

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

WORDS = [
    "the",
    "a",
    "model",
    "token",
    "layer",
    "weight",
    "runs",
    "reads",
    "writes",
    "small",
    "large",
    "quickly",
    "isn't",
    "they'll",
    "7",
    "42",
    "1234",
    "2031",
    "3.14",
    "def",
    "return",
    "if",
    "(x)",
    "{y}",
    "==",
    "+",
    ",",
    ".",
    ";",
    "naïve",
    "Größe",
    "мир",
    "世界",
    "HTTPServer",
    "snake_case",
]
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = ["<unk>", "<s>", "</s>", "<|start|>"]
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "smollm": ("llama", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"head_dim": 128, "sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN_ROPE}),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
}


def text(words, seed=0):
    chooser = random.Random(seed)
    return "".join(chooser.choice(WORDS) + chooser.choice([" "] * 8 + ["\n", "  ", "\n\n"]) for _ in range(words))


def tokenizer_of(family):
    if family == "mistral":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.train_from_iterator([text(3000)], trainers.BpeTrainer(vocab_size=220, show_progress=False))
        learned = json.loads(backend.to_str())["model"]
        pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
        vocabulary, merges = {piece: at for at, piece in enumerate(pieces)}, list(map(tuple, learned["merges"]))
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.add_special_tokens(_SPECIAL)
    else:
        backend = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
        digits = r"\p{N}{1,3}" if family == "llama3" else r"\p{N}"
        first = pre_tokenizers.Split(Regex(_SPLIT.replace("DIGITS", digits)), "isolated")
        if family == "smollm":
            first = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [first, pre_tokenizers.ByteLevel(False, use_regex=family == "smollm")]
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=480, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator([text(3000)], trainer)
    if family in ("llama3", "mistral"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **named)


def save(folder, family, **settings):
    """Returns the model. Its rows take K-quants, and its table has more rows than there are tokens."""
    model_type, own = FAMILIES[family]
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"initializer_range": 0.06} | own | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="2MB" if family == "mistral" else "1GB")
    tokenizer_of(family).save_pretrained(folder)
    return model
