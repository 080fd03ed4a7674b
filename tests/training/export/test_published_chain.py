"""Each stage from text to a Space is pushed to the Hub double, and opened by the standard client."""

import json
from pathlib import Path

from datasets import load_dataset
from huggingface_hub import ModelCard, SpaceCard, snapshot_download
from llama_cpp import Llama
from transformers import pipeline

import tiwizi
from tests.support.tiny_model import create_tiny_recipe, generate_sentences


def test_every_release_is_accepted_linked_and_loadable(hub, tmp_path, monkeypatch):
    def push(name):
        return tiwizi.push(f"local-{name}", f"me/{name}", "v1.0.0", public=True).commit

    hub.max_siblings = hub.page_size = 3
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("\n".join(generate_sentences(200)), encoding="utf-8")
    sources, splits = [{"location": "text.txt", "licence": "cc0-1.0"}], {"validation": 0.1, "test": 0.1}
    recipe = tiwizi.CorpusRecipe(lang="kab", sources=sources, splits=splits, identifier="none")
    corpus = tiwizi.build(recipe, "local-corpus")
    tiwizi.pretrain(create_tiny_recipe("local-corpus", max_length=64), Path("local-model"))
    tiwizi.evaluate_models(
        tiwizi.EvalRecipe(models=["local-model"], texts=["local-corpus"], tasks=["bits"], limit=5),
        "local-scores",
    )
    assert tiwizi.read_manifest("local-model").results[-1].revision == corpus.content_hash
    tiwizi.export_gguf(tiwizi.GgufRecipe(model="local-model", quants=["Q8_0"], title="tiny"), "local-gguf")
    tiwizi.write_space(tiwizi.SpaceRecipe(model="local-gguf"), "local-space")
    commits = {name: push(name) for name in ("corpus", "model", "scores", "gguf", "space")}

    dataset = load_dataset("me/corpus", revision="v1.0.0")
    assert sum(dataset.num_rows.values()) == corpus.counts["kept"]
    generate = pipeline("text-generation", "me/model", revision="v1.0.0")
    assert generate("Aqcic", max_new_tokens=2)[0]["generated_text"].startswith("Aqcic")
    llama = Llama.from_pretrained("me/gguf", "tiny-Q8_0.gguf", n_ctx=64, verbose=False)
    assert llama.tokenize(b"Aqcic", add_bos=False) == generate.tokenizer.encode(
        "Aqcic", add_special_tokens=False
    )
    space = Path(snapshot_download("me/space", repo_type="space", revision="v1.0.0"))
    assert (space / json.loads((space / "space.json").read_text())["file"]).is_file()

    model, gguf = ModelCard.load("me/model"), ModelCard.load("me/gguf")
    assert (model.data.datasets, gguf.data.base_model) == (["me/corpus"], "me/model")
    assert SpaceCard.load("me/space").data.models == ["me/gguf"]
    assert len(model.data.eval_results) == 2
    assert {
        (result.dataset_type, result.dataset_split, result.dataset_revision)
        for result in model.data.eval_results
    } == {("me/corpus", "test", commits["corpus"])}
    assert "## Scores of the source model" in gguf.text
    for repo in hub.repos.values():
        assert b"local-" not in repo.get_files()["README.md"].replace(b"--local-dir", b"")
