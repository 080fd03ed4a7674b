import json
import shutil

from tokenizers import Tokenizer, normalizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.chat_model import CHATML, build_random_model, save_model
from tiwizi.evaluation.gguf_runtime import GgufRuntime
from tiwizi.evaluation.recipe import EvalRecipe
from tiwizi.spaces.engine import load_llama
from tiwizi.spaces.prompts import Prompter
from tiwizi.training.export.families import QWEN_PATTERN
from tiwizi.training.export.stage import GgufRecipe, export_gguf

TEXT = "Iḍelli yenna-yas ad d-yas ɣer taddart, ečč! می\u200cروم به ۱۴۰۳"


def export_model(tmp_path, tokenizer, family, **options):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "max_position_embeddings": 64,
        "tie_word_embeddings": True,
    }
    model = build_random_model(tokenizer, family, vocab_size=len(tokenizer) + 90, **sizes)
    directory = save_model(tmp_path / "model", model, tokenizer)
    manifest = export_gguf(GgufRecipe(model=str(directory), quants="F16", **options), tmp_path / "out")
    return load_llama(tmp_path / "out/model-F16.gguf", 64), manifest


def test_new_merges_keep_the_qwen_pre_tokenizer_name(data, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    stock = TikTokenConverter(str(data / "tokenizers/qwen.tiktoken"), QWEN_PATTERN).converted()
    stock.normalizer = normalizers.NFC()
    content = json.loads(stock.to_str())
    new = []
    # The second changes how the probe text of llama.cpp's converter is cut.
    for word in (" taddart", "🚀", "ečč"):
        joined, *pieces = stock.encode(word).tokens
        for piece in pieces:
            content["model"]["merges"].append([joined, piece])
            joined += piece
            new.append(content["model"]["vocab"].setdefault(joined, len(content["model"]["vocab"])))
    backend = Tokenizer.from_str(json.dumps(content))
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=CHATML
    )

    llama, _ = export_model(tmp_path, tokenizer, "qwen3")
    ids = llama.tokenize(TEXT.encode())
    assert llama.metadata["tokenizer.ggml.pre"] == "qwen2"
    assert ids == tokenizer.encode(TEXT)
    assert set(ids) & set(new)
    assert llama.detokenize(ids).decode() == TEXT


def test_a_sentencepiece_vocabulary_gives_the_same_ids(data, tmp_path):
    shutil.copyfile(data / "tokenizers/mistral_v3.model", tmp_path / "tokenizer.model")
    tokenizer = LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
        "{% else %}{{ raise_exception('no system role') }}{% endif %}{% endfor %}"
    )
    llama, manifest = export_model(
        tmp_path, tokenizer, "llama", lang="kab", text=str(data / "kab/books/amakrad.txt")
    )
    assert manifest.counts["tokenised"] > 250
    assert Prompter(llama).encode_text(TEXT) == tokenizer.encode(TEXT, add_special_tokens=False)
    assert ".System" not in (tmp_path / "out/Modelfile").read_text()

    messages = [{"role": "user", "content": "Acu?"}]
    file = GgufRuntime(tmp_path / "out/model-F16.gguf", EvalRecipe(models=["out"], context=64))
    expected = tokenizer.apply_chat_template(messages, return_dict=False)
    assert Prompter(llama).encode_chat("", ["Acu?"]) == file.encode_prompt(messages) == expected
    # As llama-server and Ollama tokenize the prompt.
    assert llama.tokenize(b"[INST] Acu?[/INST]", special=True) == expected
    line = tokenizer.encode("assistant\n")
    assert line + file.encode_answer(line, "Ih.") == tokenizer.encode("assistant\nIh.")
