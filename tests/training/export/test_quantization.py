"""The importance matrix: what it measures, which rows it reads, and what it gains."""

import numpy as np
import pytest
import torch

from tests.support.bases import write_family_model
from tests.support.chat_model import build_byte_level_tokenizer, build_random_model, save_model
from tests.support.releases import OPEN, write_dataset
from tiwizi import GgufRecipe, export_gguf
from tiwizi.evaluation.testsets import load_builtin_prompts
from tiwizi.lineage import load_model, open_lineage
from tiwizi.profiles import load_profile
from tiwizi.training.export import stage
from tiwizi.training.export.quantization import compute_importance_matrix
from tiwizi.training.export.verification import ReferenceModel

TEXTS = load_builtin_prompts(load_profile("kab"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """As in a trained model, a few features are much larger than the others."""
    tokenizer = build_byte_level_tokenizer()
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.03}
    model = build_random_model(tokenizer, **sizes)
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data[::32] *= 10
    return save_model(tmp_path_factory.mktemp("outliers") / "model", model, tokenizer)


def test_the_matrix_has_the_mean_squares_in_the_column_order_of_the_gguf_file(tmp_path):
    lineage, sequences = open_lineage(str(write_family_model(tmp_path, "qwen3_5"))), [[5, 6, 7], [8, 9, 9]]
    matrix = compute_importance_matrix(ReferenceModel(lineage), sequences)
    model, inputs = load_model(lineage), []
    model.model.layers[0].linear_attn.out_proj.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    model(torch.tensor(sequences))
    heads = inputs[0].detach().square().mean((0, 1)).view(4, -1)
    np.testing.assert_allclose(matrix["blk.0.ssm_out.weight"], heads[[0, 2, 1, 3]].ravel(), rtol=1e-4)
    assert {"token_embd.weight", "blk.3.attn_q.weight", "blk.0.ffn_down.weight"} <= matrix.keys()


def test_text_gives_a_matrix_by_default_and_it_lowers_the_divergence(model, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    settings = {"model": model, "lang": "kab", "text": tmp_path / "text.txt"}
    plain = export_gguf(GgufRecipe(**settings, imatrix=False), tmp_path / "out").details
    calibrated = export_gguf(GgufRecipe(**settings, quants="Q4_K_M,Q8_0"), tmp_path / "out").details
    assert [file.imatrix for file in plain.files + calibrated.files] == [False, True, False]
    assert calibrated.files[0].kl_divergence < 0.67 * plain.files[0].kl_divergence
    assert "importance matrix of Q4_K_M was computed" in (tmp_path / "out/README.md").read_text()


def test_a_corpus_is_calibrated_on_its_train_split(model, tmp_path, monkeypatch):
    shards = [("default", "train", OPEN.name, TEXTS[2:]), ("default", "test", OPEN.name, TEXTS[:3])]
    write_dataset(tmp_path / "corpus", shards, [OPEN])
    calls = []
    monkeypatch.setattr(stage, "sample_calibration_tokens", lambda _, texts: calls.append(texts) or [])
    export_gguf(GgufRecipe(model=model, lang="kab", text=tmp_path / "corpus"), tmp_path / "out")
    assert calls == [TEXTS[3:]]


def test_a_text_that_is_scored_completely_gives_no_matrix(cli, model, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS[:3]), encoding="utf-8")
    outcome = cli("gguf", model, "--lang", "kab", "--text", tmp_path / "text.txt", "--out", tmp_path / "out")
    assert (outcome.code, "no importance matrix" in outcome.err) == (0, True)
