"""Tiny random base models of several families, and conversations to tune them on."""

import json
from importlib.resources import files

import polars as pl
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CohereTokenizer,
    GemmaTokenizer,
    LlamaTokenizer,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
    TokenizersBackend,
)
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.releases import OPEN
from tiwizi.manifest import Manifest
from tiwizi.release import create_release

ENGLISH = [
    f"{who} {does} the {what} {when}."
    for who in ("The boy", "My brother", "A teacher", "The old man")
    for does in ("ate", "brought", "found", "saw")
    for what in ("bread", "figs", "book")
    for when in ("yesterday", "today", "in the village")
]


def train_bpe(pre_tokenizer, **options):
    """Return the `vocab` and `merges` of a BPE trained on `ENGLISH`."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizer
    learner.train_from_iterator(ENGLISH, trainers.BpeTrainer(show_progress=False, **options))
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def train_byte_level_bpe():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return train_bpe(
        pre_tokenizers.ByteLevel(add_prefix_space=False), vocab_size=300, initial_alphabet=alphabet
    )


def train_sentencepiece_bpe(special_tokens):
    """As in SentencePiece, `special_tokens` come first, then a token for each byte."""
    first_tokens = [*special_tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    alphabet = [*map(chr, range(33, 127)), "\n"]
    return train_bpe(
        pre_tokenizers.Metaspace(), vocab_size=400, special_tokens=first_tokens, initial_alphabet=alphabet
    )


def create_base_tokenizer(chat_tokens=True):
    """Learnt on English. As in Qwen's, the special tokens come after the vocabulary."""
    special = ["<|im_start|>", "<|im_end|>"] if chat_tokens else []
    return Qwen2Tokenizer(**train_byte_level_bpe(), extra_special_tokens=special)


def load_qwen_tokenizer(data):
    """Qwen's real vocabulary, with its first three special tokens."""
    vocab, merges = TikTokenConverter().extract_vocab_merges_from_model(
        str(data / "tokenizers/qwen.tiktoken")
    )
    return Qwen2Tokenizer(vocab=vocab, merges=merges, extra_special_tokens=["<|im_start|>", "<|im_end|>"])


def write_base(
    directory, kind="qwen3", *, tied=True, padding=17, licence="apache-2.0", tokenizer=None, **config
):
    tokenizer = tokenizer or create_base_tokenizer()
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    settings = AutoConfig.for_model(
        "gemma3_text" if kind == "gemma3" else kind,
        vocab_size=len(tokenizer) + padding,
        tie_word_embeddings=tied,
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
        initializer_range=0.1,
        **(sizes | config),
    )
    if kind == "gemma3":  # It has a vision tower, and its weights are stored under other names.
        vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16}
        settings = AutoConfig.for_model(
            kind, text_config=settings, vision_config=vision, mm_tokens_per_image=1
        )
    AutoModelForCausalLM.from_config(settings).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    stated = f"other\nlicense_name: {licence}" if licence == "qwen-research" else licence
    (directory / "README.md").write_text(f"---\nlicense: {stated}\n---\n")
    return directory


LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATES = {
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "gemma4": "gemma4_v5",
    "gemma4_text": "gemma4_v5",
    "mistral": "mistral_7b_v0_3",
    "smollm3": "smollm3",
    "cohere2": "cohere2",
    "qwen3_5": "qwen3_5_nothink",
    "qwen3_5_text": "qwen3_5_nothink",
}
"""For each model type of `write_family_model`, the name of its chat template in TRL."""
ALTERNATING_ATTENTION = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16}
TEXT_CONFIGS = {
    "gemma3": ALTERNATING_ATTENTION | {"query_pre_attn_scalar": 32},
    "gemma4": ALTERNATING_ATTENTION
    | {
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "mistral": {"sliding_window": None, "tie_word_embeddings": False},
    "smollm3": {},
    "cohere2": {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 16},
    "qwen3_5": {
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL_CONFIGS = {
    "gemma3": {"vision_config": VISION_SIZES | {"image_size": 16}, "mm_tokens_per_image": 1},
    "gemma4": {
        "vision_config": VISION_SIZES
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}
    },
    "qwen3_5": {
        "vision_config": VISION_SIZES | {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
    },
}


def create_family_tokenizer(family):
    """Return a tokenizer with the class, pre-tokenizer and special tokens of `family`'s released models."""
    if family.startswith("gemma"):
        turns = ["<start_of_turn>", "<end_of_turn>"] if family == "gemma3" else ["<|turn>", "<turn|>"]
        extra = turns + ["<|think|>", "<|channel>", "<channel|>"] * (family == "gemma4")
        bpe = train_sentencepiece_bpe(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *extra])
        return GemmaTokenizer(**bpe, extra_special_tokens=extra, add_bos_token=True)
    if family == "mistral":
        extra = ["[INST]", "[/INST]"]
        bpe = train_sentencepiece_bpe(["<unk>", "<s>", "</s>", *extra])
        return LlamaTokenizer(**bpe, extra_special_tokens=extra, add_bos_token=True)
    bpe = train_byte_level_bpe()
    if family == "cohere2":
        names = ["START_OF_TURN_TOKEN", "USER_TOKEN", "CHATBOT_TOKEN", "SYSTEM_TOKEN"]
        tokenizer = CohereTokenizer(
            **bpe, extra_special_tokens=[f"<|{name}|>" for name in names], add_bos_token=True
        )
        tokenizer.add_tokens(["<|START_RESPONSE|>", "<|END_RESPONSE|>"], special_tokens=True)
        return tokenizer
    options = {"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]}
    if family == "qwen3_5":
        tokenizer = Qwen3_5Tokenizer(**bpe, **options)
    else:
        backend = Tokenizer(models.BPE(**bpe, ignore_merges=True))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        tokenizer = TokenizersBackend(tokenizer_object=backend, pad_token="<|im_end|>", **options)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def write_family_model(directory, model_type, *, tokenizer=None, **config):
    """Write a random instruction-tuned model of `model_type`, a key of `TEMPLATES`, laid out as on the Hub.

    `gemma3`, `gemma4` and `qwen3_5` have a vision tower. Norm weights are random too, so that a wrong
    conversion changes the logits. `config` overrides the text model's settings.
    """
    family = model_type.removesuffix("_text")
    tokenizer = tokenizer or create_family_tokenizer(family)
    tokenizer.chat_template = (files("trl") / f"chat_templates/{TEMPLATES[model_type]}.jinja").read_text()
    stop_ids = [tokenizer.eos_token_id]
    stop_ids += [tokenizer.vocab[token] for token in ("<end_of_turn>", "<turn|>") if token in tokenizer.vocab]
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    settings |= {"vocab_size_per_layer_input": len(tokenizer)} if family == "gemma4" else {}
    settings |= TEXT_CONFIGS[family] | config
    text_config = AutoConfig.for_model(
        f"{family}_text" if family in MULTIMODAL_CONFIGS else family, **settings
    )
    torch.manual_seed(0)
    if model_type in MULTIMODAL_CONFIGS:
        model = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(
                model_type,
                text_config=text_config,
                tie_word_embeddings=settings["tie_word_embeddings"],
                **MULTIMODAL_CONFIGS[model_type],
            )
        )
    else:
        model = AutoModelForCausalLM.from_config(text_config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    model.generation_config.eos_token_id = stop_ids
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return directory


def publish_base(hub, directory, name="maker/base"):
    hub.add("model", name, {path.name: path.read_bytes() for path in directory.iterdir()})
    return name


def build_chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def write_chats(directory, chats, inputs=(OPEN,)):
    with create_release(directory) as draft:
        draft.add_shard(pl.DataFrame({"messages": chats}), split="train", publishable=True)
        # The card of a bare manifest: these rows came from no generator.
        draft.finish(Manifest(kind="instructions", card="base", title="Chats", inputs=list(inputs)))
    return directory


def compute_logits(model, ids):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids])).logits[0]
