"""Scores and CPU time of `tiwizi eval` against lm-evaluation-harness, on the same model and rows.

    python -m benchmarks.eval_harness MODEL --harness-python VENV/bin/python [--scale 4]

The harness needs its own environment, with `lm-eval[hf]`. Belebele and Global-MMLU use its task templates,
on rows in those layouts that are made from FLORES and ParsiNLU. The times exclude imports and loading.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

MAX_NEW_TOKENS = 32
BATCH_SIZE = 16


def write_rows(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_choice_sets(data: Path, directory: Path, scale: int) -> dict[str, str]:
    from tiwizi.evaluation.multiple_choice import ENGLISH_QUESTIONS_PATH

    lines = ENGLISH_QUESTIONS_PATH.read_text(encoding="utf-8").splitlines()[1 : 1 + 25 * scale]
    english = [line.split("\t") for line in lines]
    lines = (data / "fa/parsinlu-multiple-choice.jsonl").read_text(encoding="utf-8").splitlines()
    persian = [
        row for row in map(json.loads, lines) if len(row["candidates"]) == 4 and all(row["candidates"])
    ]
    persian = persian[:: len(persian) // (4 * scale)][: 4 * scale]
    sentences = (data / "kab/parallel/flores200/eng_Latn.devtest").read_text(encoding="utf-8").splitlines()
    sets = {
        "arc": [
            {"question": question, "choices": {"text": choices, "label": list("ABCD")}, "answerKey": "A"}
            for question, *choices in english
        ],
        "parsinlu": persian,
        "global_mmlu": [
            {"question": row["question"], "answer": "ABCD"[int(row["answer"]) - 1]}
            | {f"option_{letter}": text for letter, text in zip("abcd", row["candidates"], strict=True)}
            for row in persian
        ],
        # As in Belebele, a passage has about four sentences and two questions.
        "belebele": [
            {"flores_passage": " ".join(sentences[index // 2 * 4 :][:4]), "question": question}
            | {f"mc_answer{number}": text for number, text in enumerate(choices, 1)}
            | {"correct_answer_num": "1"}
            for index, (question, *choices) in enumerate(english[: 6 * scale])
        ],
    }
    return {name: write_rows(directory / f"{name}.jsonl", rows) for name, rows in sets.items()}


def run_tiwizi(model: str, data: Path, directory: Path, scale: int) -> tuple[dict, dict]:
    """Return the results by task, and the settings of the same tasks in the harness."""
    from tiwizi import EvalRecipe
    from tiwizi.evaluation.benchmark import Benchmark, load_benchmark
    from tiwizi.evaluation.likelihood import Scorer
    from tiwizi.evaluation.torch_runtime import TorchRuntime
    from tiwizi.profiles import load_profile

    files, stem = write_choice_sets(data, directory, scale), data / "kab/parallel/tatoeba_challenge/eng-kab"
    recipe = EvalRecipe(
        models=[model],
        tasks=["choices", "translation"],
        choices=list(files.values()),
        parallel=[{"own": f"{stem}.kab", "other": f"{stem}.eng"}],
        normalize=False,
        max_new_tokens=MAX_NEW_TOKENS,
        batch_size=BATCH_SIZE,
    )
    profile, runtime = load_profile("kab"), TorchRuntime(model, recipe)
    benchmark, results, tasks = load_benchmark(recipe, profile), {}, {}

    bits: list[float] = []

    class RecordingScorer(Scorer):
        def compute_continuation_bits(self, pairs: list) -> list[float]:
            bits.extend(super().compute_continuation_bits(pairs))
            return bits

    runtime.scorer = RecordingScorer(**vars(runtime.scorer))

    def evaluate_task(name: str, **test_sets: list) -> None:
        start_time = time.process_time()
        bits.clear()
        output = Benchmark(recipe, profile, **test_sets).evaluate_model(name, runtime)
        results[name] = {
            "seconds": time.process_time() - start_time,
            "score": output.scores[0].estimate.value,
        }
        results[name]["outputs"] = next(
            iter(output.translations.values()), [-cost * math.log(2) for cost in bits]
        )

    for (name, path), questions in zip(files.items(), benchmark.question_sets, strict=False):
        evaluate_task(name, question_sets=[questions])
        tasks[name] = {"rows": path}
    translations = benchmark.translation_sets[0]
    translations.pairs[:] = translations.pairs[:: len(translations.pairs) // (16 * scale)][: 16 * scale]
    path = write_rows(directory / "pairs.jsonl", [{"text": a, "target": b} for a, b in translations.pairs])
    examples = "".join(f"Kabyle: {text}\nEnglish: {target}\n\n" for text, target in translations.examples)
    instruction = "Translate this from Kabyle into English. Reply with the translation only.\n\n"
    if runtime.follows_instructions:
        evaluate_task("chat_translation", translation_sets=[translations])
        tasks["chat_translation"] = {"rows": path, "doc_to_text": instruction + "{{text}}", "until": []}
    runtime.template = None
    evaluate_task("few_shot_translation", translation_sets=[translations])
    prompt = examples + "Kabyle: {{text}}\nEnglish:"
    tasks["few_shot_translation"] = {"rows": path, "doc_to_text": prompt, "until": ["\n"]}
    return results, tasks


def run_harness(model: str, directory: Path) -> None:
    """Run in the harness's environment: read `tasks.json` in `directory`, and write `results.json`."""
    import lm_eval
    import yaml
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    templates = {
        "arc": "arc/arc_easy.yaml",
        "belebele": "belebele/_default_template_yaml",
        "global_mmlu": "global_mmlu/full/fa/_fa_template_yaml",
    }
    language_model = HFLM(model, dtype="float32", device="cpu", batch_size=BATCH_SIZE)
    manager, results = TaskManager(include_defaults=False), {}
    for name, settings in json.loads((directory / "tasks.json").read_text()).items():
        if name in templates:
            task = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks" / templates[name]).read_text())
        elif name == "parsinlu":
            task = {"doc_to_text": "{{question.strip()}}", "doc_to_target": "{{answer | int - 1}}"}
            task |= {"output_type": "multiple_choice", "doc_to_choice": "{{candidates | map('trim') | list}}"}
        else:
            generation = {"until": settings["until"], "max_gen_toks": MAX_NEW_TOKENS, "do_sample": False}
            task = {"output_type": "generate_until", "generation_kwargs": generation}
            task |= {"doc_to_text": settings["doc_to_text"], "doc_to_target": "target"}
        metric = "acc_norm" if task["output_type"] == "multiple_choice" else "chrf++"
        task = {key: value for key, value in task.items() if not key.endswith(("_split", "_name", "tag"))}
        task |= {
            "task": name,
            "dataset_path": "json",
            "test_split": "test",
            "metric_list": [{"metric": metric}],
        }
        task["dataset_kwargs"] = {"data_files": {"test": settings["rows"]}, "cache_dir": str(directory)}
        start_time = time.process_time()
        output = lm_eval.simple_evaluate(
            language_model,
            tasks=[task],
            task_manager=manager,
            bootstrap_iters=0,
            apply_chat_template=name == "chat_translation",
        )
        replies = [reply for sample in output["samples"][name] for reply in sample["filtered_resps"]]
        results[name] = {
            "seconds": time.process_time() - start_time,
            "score": output["results"][name][f"{metric},none"],
            "outputs": [reply.strip() if isinstance(reply, str) else reply[0] for reply in replies],
        }
    (directory / "results.json").write_text(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--harness-python")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of rows")
    parser.add_argument("--run-harness-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_harness_in:
        return run_harness(options.model, options.run_harness_in)
    from tiwizi.inputs import open_model

    model = str(open_model(options.model).directory)
    with TemporaryDirectory() as temporary:
        directory, data = Path(temporary), Path(os.environ["TIWIZI_DATA"])
        ours, tasks = run_tiwizi(model, data, directory, options.scale)
        (directory / "tasks.json").write_text(json.dumps(tasks))
        command = [options.harness_python or sys.executable, "-P", __file__, model]
        environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DO_NOT_TRACK": "1",
        }
        subprocess.run(
            [*command, "--run-harness-in", temporary], env=environment, check=True, stdout=sys.stderr
        )
        theirs = json.loads((directory / "results.json").read_text())
    print("| Task | Tiwizi | Harness | Agreement | Tiwizi, CPU s | Harness, CPU s | Speedup |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for name, result in ours.items():
        reference = theirs[name]
        pairs = list(zip(result["outputs"], reference["outputs"], strict=True))
        agreement = (
            f"{sum(a == b for a, b in pairs)} of {len(pairs)} identical"
            if name.endswith("translation")
            else f"{len(pairs)} log-likelihoods within {max(abs(a - b) for a, b in pairs):.4f}"
        )
        print(
            f"| {name} | {result['score']:.3f} | {reference['score']:.3f} | {agreement} "
            f"| {result['seconds']:.1f} | {reference['seconds']:.1f} "
            f"| {reference['seconds'] / result['seconds']:.1f} |"
        )
    our_total, their_total = (sum(row["seconds"] for row in rows.values()) for rows in (ours, theirs))
    print(f"| all | | | | {our_total:.1f} | {their_total:.1f} | {their_total / our_total:.1f} |")
    return None


if __name__ == "__main__":
    main()
