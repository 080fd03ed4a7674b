"""A small base model in Kabyle, scored before `adapt`, after it, and after `sft`.

    python -m benchmarks.tuning_stages CORPUS --out DIR

CORPUS is `tiwizi build` of corpus-kab and kab/books. TIWIZI_DATA names the directory of real data.
"""

import argparse
import os
from pathlib import Path

from tiwizi import AdaptRecipe, EvalRecipe, SftRecipe, TasksRecipe, adapt, evaluate_models, instruct, sft

ADAPT_STEPS, SFT_STEPS, SCORED_ROW_COUNT, MAX_NEW_TOKENS = 200, 100, 64, 128
SHARED_KEYS = {"max_length": 512, "validation_tokens": 4000}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    data = Path(os.environ["TIWIZI_DATA"])
    tasks, adapted, tuned = (options.out / name for name in ("tasks", "adapted", "tuned"))
    kinds = [{"kind": kind, "max_characters": 200} for kind in ("spelling", "continuation")]
    instruct(TasksRecipe(lang="kab", corpus=options.corpus, tasks=kinds), tasks)
    adapt_recipe = AdaptRecipe(
        model_name_or_path=options.base,
        dataset_name=options.corpus,
        add_tokens=2000,
        replay=[{"dataset_name": data / "langid/eng_Latn.tatoeba.txt", "share": 0.1}],
        learning_rate=2e-3,
        embedding_learning_rate=1e-2,
        max_steps=ADAPT_STEPS,
        eval_steps=ADAPT_STEPS,
        **SHARED_KEYS,
    )
    adapt(adapt_recipe, adapted)
    sft_recipe = SftRecipe(
        model_name_or_path=adapted,
        dataset_name=tasks,
        chat_template="chatml",
        learning_rate=1e-3,
        max_steps=SFT_STEPS,
        eval_steps=SFT_STEPS,
        **SHARED_KEYS,
    )
    sft(sft_recipe, tuned)
    flores = data / "kab/parallel/flores200"
    eval_recipe = EvalRecipe(
        models=[options.base, str(adapted), str(tuned)],
        lang="kab",
        tasks=["bits", "choices", "answers"],
        texts=[str(flores / "kab_Latn.devtest"), str(flores / "eng_Latn.devtest"), str(tasks)],
        limit=SCORED_ROW_COUNT,
        max_new_tokens=MAX_NEW_TOKENS,
    )
    print(evaluate_models(eval_recipe, options.out / "scores").table())


if __name__ == "__main__":
    main()
