"""A tiny Llama that has memorized a few model-written exchanges, and other small models to export."""

from contextlib import closing

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tiwizi.spaces.engine import Engine
from tiwizi.training.export.families import QWEN_PATTERN
from tiwizi.training.export.stage import GgufRecipe, export_gguf

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LONG_WORD = "دانشگاههایکشورمان"
PERSIAN = "دو راه می\u200cشناسم:\n\n1. Python ساده است\n2. Java\n\n```\nif x:\n    f(x)\n```"
PERSIAN += "\n\nAzul fell-awen a medden."
MARKUP = "<img src=x onerror=alert(1)> ![a](/x.png) **d**"
ANIMALS = ["izem", "uccen", "ilef", "inisi", "awtul", "izirdi", "abareɣ", "iddew"]
EXCHANGES = {
    "Azul, amek tettiliḍ?": "Aql-i bxir, iḍelli ččiɣ aɣrum.",
    "سلام": PERSIAN,
    "long": LONG_WORD,
    "html": MARKUP,
    **{str(number): f"{animal} {number} {animal}." for number, animal in enumerate(ANIMALS)},
}


def build_byte_level_tokenizer(pre_tokenizer=None, template=CHATML, **roles):
    """It has merges for one long word only, so most Kabyle and Persian letters take several tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer or build_pre_tokenizer(QWEN_PATTERN)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    backend.train_from_iterator([LONG_WORD, "assistant", "user", "It's 1234567 , 89...\n\n"], trainer)
    roles = {"eos_token": "<|endoftext|>"} | roles
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def build_pre_tokenizer(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def build_random_model(tokenizer, family="llama", **settings):
    """Return a model with large weights and random norms and biases, so that any conversion bug shows."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
    return model


def save_model(directory, model, tokenizer, **options):
    model.save_pretrained(directory, **options)
    tokenizer.save_pretrained(directory)
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return directory


def memorize_exchanges(model, tokenizer):
    rows = []
    for question, answer in EXCHANGES.items():
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.encode(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
        reply = tokenizer.encode(answer + "<|im_end|>")
        rows.append((torch.tensor(prompt + reply), torch.tensor([-100] * len(prompt) + reply)))
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=padding)
        for column, padding in zip(zip(*rows, strict=True), (0, -100), strict=True)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95))
    for _ in range(130):
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Like a tuned Qwen base: spare embedding rows, and an end token that is not the template's."""
    tokenizer = build_byte_level_tokenizer()
    model = memorize_exchanges(build_random_model(tokenizer, vocab_size=384), tokenizer)
    return save_model(tmp_path_factory.mktemp("models") / "by-heart", model, tokenizer)


@pytest.fixture(scope="session")
def chat_gguf(chat_model):
    out = chat_model.with_name("gguf")
    export_gguf(GgufRecipe(model=str(chat_model), quants=["F16", "Q8_0"], lang="kab"), out)
    return out


@pytest.fixture
def engine(chat_gguf):
    with closing(Engine(chat_gguf / "by-heart-F16.gguf", threads=1)) as engine:
        yield engine
