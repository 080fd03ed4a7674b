from itertools import pairwise

import pytest
import torch
import yaml
from gguf import GGUFReader
from huggingface_hub import snapshot_download
from tokenizers import pre_tokenizers, processors

from tests.support.chat_model import (
    CHATML,
    build_byte_level_tokenizer,
    build_pre_tokenizer,
    build_random_model,
    save_model,
)
from tiwizi.manifest import Input, Manifest
from tiwizi.release import read_manifest
from tiwizi.spaces.engine import load_llama
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.training.export.families import LLAMA3_PATTERN
from tiwizi.training.export.stage import GgufRecipe, export_gguf


@pytest.fixture
def export(tmp_path):
    """Export a model, and return its first file in llama.cpp and the manifest."""

    def run(model, tokenizer, quants="F16", **options):
        directory = save_model(tmp_path / "model", model, tokenizer)
        manifest = export_gguf(GgufRecipe(model=str(directory), quants=quants, **options), tmp_path / "out")
        return load_llama(tmp_path / "out" / manifest.details.files[0].name, 256, logits_all=True), manifest

    return run


def assert_same_logits(llama, model):
    """Against the whole model in transformers, so that the export's own reference is checked too."""
    tokens = torch.randint(300, (200,), generator=torch.Generator().manual_seed(1))
    llama.eval(tokens.tolist())
    with torch.no_grad():
        expected = model.eval()(input_ids=tokens[None]).logits[0].float()
    assert (torch.as_tensor(llama.scores[:200]) - expected).norm() < 0.005 * expected.norm()


YARN = {"original_max_position_embeddings": 64}


def build_rope_config(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "vocab_size": 512}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        (
            "llama",
            build_rope_config(
                "llama3", original_max_position_embeddings=64, low_freq_factor=1.0, high_freq_factor=4.0
            ),
        ),
        ("llama", build_rope_config("linear")),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", build_rope_config("yarn", **YARN)),
        ("qwen3", {"head_dim": 32}),
        ("qwen3", build_rope_config("yarn", **YARN, beta_fast=4.0, beta_slow=0.25, attention_factor=1.4)),
        ("llama", build_rope_config("yarn", **YARN, mscale=2.0, mscale_all_dim=0.5)),
        ("mistral", {"sliding_window": 200}),
        ("cohere", {"pad_token_id": 0}),
    ],
)
def test_each_family_gives_the_logits_of_transformers(export, family, settings):
    tokenizer = build_byte_level_tokenizer()
    model = build_random_model(tokenizer, family, **settings)
    assert_same_logits(export(model, tokenizer)[0], model)


def test_every_quant_is_made_measured_and_listed(cli, tmp_path):
    tokenizer = build_byte_level_tokenizer()
    model = build_random_model(
        tokenizer, hidden_size=256, intermediate_size=256, num_hidden_layers=1, initializer_range=0.03
    )
    directory = save_model(tmp_path / "m", model.bfloat16(), tokenizer, max_shard_size="200KB")
    outcome = cli(
        "gguf",
        directory,
        "--quant",
        "iq4_xs,Q4_K_M,Q5_K_M,Q6_K",
        "--quant",
        "Q8_0,BF16",
        "--out",
        tmp_path / "out",
    )
    files = read_manifest(tmp_path / "out").details.files
    assert {path.name for path in (tmp_path / "out").glob("*.gguf")} == {file.name for file in files}
    for smaller, larger in pairwise(files):
        assert smaller.bytes < larger.bytes
    for smaller, larger in pairwise(files[1:]):
        assert smaller.kl_divergence > larger.kl_divergence
    stored = next(tensor for tensor in GGUFReader(tmp_path / "out/m-BF16.gguf").tensors)
    assert stored.data.tobytes() == model.model.embed_tokens.weight.view(torch.uint8).numpy().tobytes()
    types = {tensor.tensor_type.name for tensor in GGUFReader(tmp_path / "out/m-Q4_K_M.gguf").tensors}
    assert "Q4_K" in types
    card = (tmp_path / "out/README.md").read_text()
    for file in files:
        assert f"| {file.bits_per_character:.3f} |" in card
        assert file.name in outcome.out
    assert "llama-server -m m-IQ4_XS.gguf -c 256" in card
    assert "ollama create" in card
    assert str(tmp_path) not in card + (tmp_path / "out/manifest.json").read_text()


def test_a_width_that_is_not_a_block_multiple_is_quantized_without_warnings(export, capfd):
    tokenizer = build_byte_level_tokenizer()
    _, manifest = export(
        build_random_model(tokenizer, hidden_size=48, intermediate_size=96), tokenizer, "Q4_K_M,Q8_0"
    )
    assert manifest.details.files[0].logit_distance < 0.2
    assert "falling back" not in capfd.readouterr().err


def test_an_adapter_is_merged_with_its_base(tmp_path):
    from peft import LoraConfig, get_peft_model

    tokenizer = build_byte_level_tokenizer()
    model = build_random_model(tokenizer)
    model.name_or_path = str(save_model(tmp_path / "base", model, tokenizer))
    adapted = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    manifest = export_gguf(GgufRecipe(model=str(tmp_path / "adapter"), quants="F16"), tmp_path / "out")
    assert_same_logits(load_llama(tmp_path / "out/adapter-F16.gguf", 256, logits_all=True), adapted)
    assert [source.name for source in manifest.inputs] == ["adapter", "base"]


def test_a_hub_model_is_named_with_its_commit(hub, chat_model, tmp_path):
    commit = hub.add("model", "me/tiny", {path.name: path.read_bytes() for path in chat_model.iterdir()})
    manifest = export_gguf(GgufRecipe(model="me/tiny", quants="Q8_0"), tmp_path / "out")
    assert (manifest.inputs[0].revision, manifest.licence) == (commit, "apache-2.0")
    assert (
        yaml.safe_load((tmp_path / "out/README.md").read_text().split("---\n")[1])["base_model"] == "me/tiny"
    )


def test_a_snapshot_in_the_hub_cache_is_named_after_its_repository(hub, chat_model, tmp_path):
    hub.add("model", "me/tiny", {path.name: path.read_bytes() for path in chat_model.iterdir()})
    manifest = export_gguf(GgufRecipe(model=snapshot_download("me/tiny"), quants="F16"), tmp_path / "out")
    assert (manifest.title, manifest.details.files[0].name) == ("tiny", "tiny-F16.gguf")


GPT2_PRE_TOKENIZER = pre_tokenizers.ByteLevel(add_prefix_space=False)


@pytest.mark.parametrize(
    ("pre_tokenizer", "name"),
    [
        (GPT2_PRE_TOKENIZER, "gpt-2"),
        (
            pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2_PRE_TOKENIZER]),
            "smollm",
        ),
        (build_pre_tokenizer(LLAMA3_PATTERN), "dbrx"),
    ],
)
def test_the_pre_tokenizer_is_named_from_its_rules(export, pre_tokenizer, name):
    tokenizer = build_byte_level_tokenizer(pre_tokenizer)
    llama, _ = export(build_random_model(tokenizer), tokenizer)
    assert llama.metadata["tokenizer.ggml.pre"] == name
    assert llama.tokenize(b"It's 1234567") == tokenizer.encode("It's 1234567")


def test_the_bos_token_is_added_once(export, tmp_path):
    tokenizer = build_byte_level_tokenizer(
        build_pre_tokenizer(LLAMA3_PATTERN), "{{ bos_token }}" + CHATML, bos_token="<|endoftext|>"
    )
    tokenizer.backend_tokenizer.model.ignore_merges = True
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    llama, _ = export(build_random_model(tokenizer), tokenizer)
    assert llama.metadata["tokenizer.ggml.pre"] == "llama-bpe"
    assert llama.tokenize(b"a") == [0, tokenizer.convert_tokens_to_ids("a")]
    assert "<|endoftext|>" not in (tmp_path / "out/Modelfile").read_text().splitlines()[1]


def test_an_added_word_is_one_token_and_stays_in_the_output(export):
    tokenizer = build_byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "ečč"])
    llama, _ = export(build_random_model(tokenizer), tokenizer)
    assert llama.tokenize("<think>ečč".encode()) == [len(tokenizer) - 2, len(tokenizer) - 1]
    assert llama.detokenize([len(tokenizer) - 2, len(tokenizer) - 1]).decode() == "<think>ečč"


def test_unused_embeddings_get_tokens_and_a_reply_stops_at_end_of_turn(engine):
    assert engine.llama.n_vocab() == 384
    assert engine.llama.metadata["tokenizer.chat_template"] == CHATML
    choice = engine.llama.create_chat_completion([{"role": "user", "content": "3"}], temperature=0)[
        "choices"
    ][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("inisi 3 inisi.", "stop")


def test_generation_tags_are_removed_from_the_template(export):
    marked = CHATML.replace("{{ m['content'] }}", "{%- generation %}{{ m['content'] }}{% endgeneration -%}")
    tokenizer = build_byte_level_tokenizer(template=marked)
    llama, _ = export(build_random_model(tokenizer), tokenizer)
    assert "generation %}" not in llama.metadata["tokenizer.chat_template"]


def test_a_base_model_gets_one_message_per_line(export, tmp_path):
    tokenizer = build_byte_level_tokenizer(template=None)
    model_metadata = ModelMetadata.from_metadata(export(build_random_model(tokenizer), tokenizer)[0].metadata)
    assert (model_metadata.kind, model_metadata.one_line) == ("base", True)
    assert 'PARAMETER stop "\n"' in (tmp_path / "out/Modelfile").read_text()


def test_the_format_spelling_and_privacy_of_a_pretrained_model_propagate(tmp_path):
    rows = "{{ eos_token }}{% for m in messages %}{{ m['content'] }}{{ eos_token }}{% endfor %}"
    tokenizer = build_byte_level_tokenizer(template=rows)
    directory = save_model(tmp_path / "model", build_random_model(tokenizer), tokenizer)
    source = Manifest(
        kind="model",
        title="Our chat",
        language="kab_Latn",
        inputs=[Input(name="family", private=True)],
        details={"message_format": "rows", "spelling": "chat"},
    )
    (directory / "manifest.json").write_text(source.to_json())
    manifest = export_gguf(GgufRecipe(model=str(directory)), tmp_path / "out")
    model_metadata = ModelMetadata.from_metadata(load_llama(tmp_path / "out/model-Q4_K_M.gguf", 64).metadata)
    assert (
        model_metadata.kind,
        model_metadata.chat_spelling,
        model_metadata.letters,
        len(model_metadata.rewrites),
    ) == (
        "scratch",
        True,
        "ɣɛḍḥṛṣṭẓčǧ",
        2,
    )
    assert "not an assistant" in model_metadata.introduction
    assert manifest.private


@pytest.mark.parametrize(("end", "kind"), [("<|endoftext|>", "base"), ("<|im_end|>", "assistant")])
def test_an_untrained_chat_template_is_dropped(export, tmp_path, end, kind):
    tokenizer = build_byte_level_tokenizer(eos_token=end)
    (tmp_path / "model").mkdir()
    details = {"stage": "adapt", "form": "full", "base": "base", "data": "corpus"}
    adapted = Manifest(kind="model", card="adapter", title="Adapted", details=details)
    (tmp_path / "model/manifest.json").write_text(adapted.to_json())
    assert export(build_random_model(tokenizer), tokenizer)[1].details.kind == kind


def test_the_card_names_the_stops_and_says_when_its_scores_are_for_english(export, tmp_path):
    tokenizer = build_byte_level_tokenizer()
    export(build_random_model(tokenizer), tokenizer)
    card = (tmp_path / "out/README.md").read_text()
    assert "sentences, in English" in card
    assert "`<|im_end|>` or `<|endoftext|>`" in card


def test_the_modelfile_has_the_template_and_the_stop(chat_gguf):
    lines = (chat_gguf / "Modelfile").read_text().splitlines()
    assert lines[0] == "FROM ./by-heart-F16.gguf"
    assert r'{{ if $.System }}{{ "<|im_start|>system\n" }}{{ $.System }}' in lines[1]
    assert lines[2:5] == [
        'PARAMETER stop "<|im_end|>"',
        'PARAMETER stop "<|endoftext|>"',
        "PARAMETER num_ctx 256",
    ]
