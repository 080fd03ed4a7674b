"""KabyLLM's three rows (chat only, pretrained only, both) on public comments, with a small model.

    TIWIZI_DATA=... python benchmarks/chat_stages.py CORPUS --out DIR

All three share a tokenizer and are scored on the same held-out comments. The comments are the OTAM corpus
(Abainia, Kara and Hamouni, 2022); their licence is unknown, so nothing made here may be published.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from tiwizi.cli import main as tiwizi
from tiwizi.evaluation.likelihood import measure_bits_per_character
from tiwizi.training.pretrain import pretrain
from tiwizi.training.scratch.recipes import PretrainRecipe, TokenizerRecipe
from tiwizi.training.scratch.texts import CONVERSATIONS, open_texts
from tiwizi.training.scratch.tokenizer import train_tokenizer

MODEL = {"num_hidden_layers": 3, "hidden_size": 96, "num_attention_heads": 3, "intermediate_size": 256}
BATCH = {"max_length": 64, "per_device_train_batch_size": 20}
CORPUS_ROWS_SCORED = 1500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1200, help="of the first stage")
    options = parser.parse_args()
    out, corpus = options.out, options.corpus

    chat, tokenizer = str(out / "chat"), out / "tokenizer"
    comments = Path(os.environ["TIWIZI_DATA"], "kab", "chat", "otam_normal.csv")
    shares = ["--validation=0.13", "--test=0.13", "--identifier=none"]
    tiwizi(
        ["build", str(comments), "--lang=kab", "--format=chat", "--column=content", *shares, f"--out={chat}"]
    )
    train_tokenizer(TokenizerRecipe(data=corpus, spelling="chat", chat_data=chat, vocab_size=2048), tokenizer)

    new: dict[str, Any] = MODEL | {"tokenizer_name_or_path": str(tokenizer)}
    on_chat = {"dataset_name": chat, "dataset_config": CONVERSATIONS, "dropout": 0.1, "eval_steps": 20}
    second = {"model_name_or_path": str(out / "pretrained-only"), "learning_rate": 2e-3, "max_steps": 200}
    recipes: dict[str, dict[str, Any]] = {
        "chat-only": new | on_chat | {"max_steps": 300},
        "pretrained-only": new | {"dataset_name": corpus, "spelling": "chat", "max_steps": options.steps},
        "both": on_chat | second | {"replay_dataset": corpus},
        "both-without-replay": on_chat | second,
    }
    standard = open_texts(corpus, spelling="chat").test
    tests = [open_texts(chat, CONVERSATIONS).test, standard.gather_every(len(standard) // CORPUS_ROWS_SCORED)]
    rows = []
    for name, keys in recipes.items():
        training = pretrain(PretrainRecipe(**BATCH | keys), out / name).details.training
        model = AutoModelForCausalLM.from_pretrained(out / name)
        scores = [
            measure_bits_per_character(model, AutoTokenizer.from_pretrained(tokenizer), texts.to_list())
            for texts in tests
        ]
        cells = " | ".join(f"{score.value:.3f} ({score.low:.3f} to {score.high:.3f})" for score in scores)
        rows.append(f"| {name} | {training.best_step} of {training.steps} | {cells} |")
    print(
        f"| Model | Best step | {len(tests[0])} comments | {len(tests[1])} corpus rows |",
        "|---|--:|--:|--:|",
        sep="\n",
    )
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
