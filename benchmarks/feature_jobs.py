"""Each feature as a command and as Python. `get_output(NAME)` is the directory that another feature wrote."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.feature_inputs import Inputs
from tiwizi.commands import STAGES

BASE = "HuggingFaceTB/SmolLM2-135M"
OUT = "@OUT@"
LOAD_KABYLE = 'from tiwizi.profiles import load_profile\nkabyle = load_profile("kab")\n'
GetOutput = Callable[[str], str]


@dataclass(frozen=True)
class Job:
    command: list[object]
    python: str
    """Code that may use `Path`, and `out` for the output directory."""
    amount: int = 1
    unit: str = ""
    stop_at: str = ""


def format_stage_call(name: str, **keys: Any) -> str:
    function, recipe = STAGES[name].function, STAGES[name].recipe
    return f"from tiwizi import {function}, {recipe}\n{function}({recipe}(**{keys!r}), out)"


def create_training_job(name: str, length: int, rows: int, **keys: Any) -> Job:
    keys |= {"max_length": length, "per_device_train_batch_size": rows, "eval_steps": keys["max_steps"]}
    flags = [word for key, value in keys.items() for word in (f"--{key}", value)]
    return Job(
        [name, *flags, "--out", OUT],
        format_stage_call(name, **keys),
        keys["max_steps"] * rows * length,
        "tokens",
    )


def create_normalize_job(lang: str, file: str, lines: int) -> Job:
    python = f"""from tiwizi.normalize import normalize_lines
with open({file!r}, encoding="utf-8") as lines:
    list(normalize_lines(lines, {lang!r}))"""
    return Job(["normalize", "--lang", lang, file], python, lines, "lines")


def create_decode_job(inputs: Inputs, file: str) -> Job:
    python = f"{LOAD_KABYLE}from tiwizi.dataset_builders.pdf.files import decode_file\n"
    words = sum(len(text.split()) for text in inputs.paragraphs)
    return Job(["decode", file], f"{python}decode_file(Path({file!r}), kabyle)", words, "words")


def create_sample_job(inputs: Inputs, command: list[object], language: str, python: str) -> Job:
    lines = LOAD_KABYLE + "from tiwizi.dataset_builders.sources.samples import read_sample\n"
    lines += f"lines = read_sample([{inputs.kabyle!r}], {language})\n"
    return Job([*command, "--out", OUT, inputs.kabyle], lines + python, len(inputs.kabyle_lines), "lines")


def create_profile_job(inputs: Inputs, get_output: GetOutput) -> Job:
    python = 'from tiwizi.charmodel.drafting import draft_profile\ndraft_profile(lines, "shy_Latn", out)'
    return create_sample_job(inputs, ["profile", "--code", "shy_Latn"], repr("shy_Latn"), python)


def create_statistics_job(inputs: Inputs, get_output: GetOutput) -> Job:
    python = "from tiwizi.charmodel.statistics import learn_statistics\nlearn_statistics(lines, kabyle, out)"
    return create_sample_job(inputs, ["statistics", "--lang", "kab"], "kabyle", python)


def create_build_job(inputs: Inputs, get_output: GetOutput) -> Job:
    command = ["build", *inputs.sources, "--lang", "kab", "--license", "cc-by-4.0", "--out", OUT]
    sources = [{"location": location, "licence": "cc-by-4.0"} for location in inputs.sources]
    return Job(
        command, format_stage_call("build", lang="kab", sources=sources), len(inputs.kabyle_lines), "lines"
    )


def create_instruct_job(inputs: Inputs, get_output: GetOutput) -> Job:
    rows = inputs.select_by_size(100, 5000)
    tasks = [{"kind": "translation", "language": "fra", "rows": rows}, {"kind": "spelling", "rows": rows}]
    keys = {"lang": "kab", "corpus": get_output("build"), "tasks": tasks}
    recipe = inputs.write_lines("tasks.yaml", [repr(keys)])
    return Job(["instruct", recipe, "--out", OUT], format_stage_call("instruct", **keys), 2 * rows, "rows")


def create_synth_job(inputs: Inputs, get_output: GetOutput) -> Job:
    rows = inputs.select_by_size(10, 200)
    command = ["synth", "--lang", "fa", "--model", "writer", "--judge", "judge", "--rows", rows, "--out", OUT]
    return Job(
        command,
        format_stage_call("synth", lang="fa", models=["writer"], judge="judge", rows=rows),
        rows,
        "rows",
    )


def create_curate_job(inputs: Inputs, get_output: GetOutput) -> Job:
    file = inputs.write_instructions(rows := inputs.select_by_size(20, 400))
    command = ["curate", file, "--lang", "fa", "--license", "apache-2.0", "--out", OUT]
    return Job(
        command, format_stage_call("curate", lang="fa", sources=[file], licence="apache-2.0"), rows, "rows"
    )


def create_tokenizer_train_job(inputs: Inputs, get_output: GetOutput) -> Job:
    corpus, size = get_output("build"), inputs.select_by_size(1024, 4096)
    command = ["tokenizer", "train", "--data", corpus, "--vocab-size", size, "--out", OUT]
    return Job(
        command, format_stage_call("tokenizer train", data=corpus, vocab_size=size), size, "new tokens"
    )


def create_tokenizer_extend_job(inputs: Inputs, get_output: GetOutput) -> Job:
    corpus, count = get_output("build"), inputs.select_by_size(100, 4000)
    command = ["tokenizer", "extend", BASE, "--data", corpus, "--add", count, "--out", OUT]
    return Job(
        command, format_stage_call("tokenizer extend", base=BASE, data=corpus, add=count), count, "new tokens"
    )


def create_tokenizer_compare_job(inputs: Inputs, get_output: GetOutput) -> Job:
    tokenizers = [get_output("tokenizer-train"), str(inputs.data / "tokenizers/qwen.tiktoken")]
    python = f"""{LOAD_KABYLE}from tiwizi.evaluation.comparison import compare_tokenizers, read_sample
compare_tokenizers({tokenizers!r}, read_sample({inputs.kabyle!r}, None, kabyle)[0], kabyle)"""
    command = ["tokenizer", "compare", *tokenizers, "--lang", "kab", "--text", inputs.kabyle]
    return Job(command, python, len(inputs.kabyle_lines), "lines")


def create_pretrain_job(inputs: Inputs, get_output: GetOutput) -> Job:
    input_keys = {
        "dataset_name": get_output("build"),
        "tokenizer_name_or_path": get_output("tokenizer-train"),
    }
    return create_training_job("pretrain", 128, 16, max_steps=inputs.select_by_size(2, 16), **input_keys)


def get_base_model(inputs: Inputs, get_output: GetOutput) -> str:
    """At the small size, the model of 2 M parameters that `pretrain` made."""
    return get_output("pretrain") if inputs.size == "small" else BASE


def create_tuning_job(name: str, base: str, dataset: str, steps: int) -> Job:
    input_keys = {"model_name_or_path": base, "dataset_name": dataset}
    return create_training_job(name, 128, 1, max_steps=steps, validation_tokens=128, **input_keys)


def create_dpo_job(inputs: Inputs, get_output: GetOutput) -> Job:
    steps = inputs.select_by_size(1, 3)
    job = create_tuning_job("dpo", get_output("sft"), inputs.preferences, steps)
    return replace(job, amount=steps, unit="steps" if steps > 1 else "1 step")


def create_review_job(inputs: Inputs, get_output: GetOutput) -> Job:
    return create_server_job(
        "review", get_output("build"), inputs.select_by_size("small corpus", "large corpus")
    )


def create_server_job(command: str, directory: str, description: str) -> Job:
    python = f"""import signal
from tiwizi import serve_{command}
with serve_{command}({directory!r}) as url:
    print(url, flush=True)
    signal.pause()"""
    return Job([command, directory], python, 1, description, stop_at="http://")


def create_merge_job(inputs: Inputs, get_output: GetOutput) -> Job:
    adapter = get_output("adapt")
    return Job(
        ["merge", adapter, "--out", OUT], format_stage_call("merge", model=adapter), 1, "model of 135 M"
    )


def describe_model_size(inputs: Inputs) -> str:
    return inputs.select_by_size("model of 2 M", "model of 135 M")


def create_eval_job(inputs: Inputs, get_output: GetOutput) -> Job:
    model, corpus, rows = get_output("pretrain"), get_output("build"), inputs.select_by_size(4, 100)
    own, other = (str(inputs.data / f"kab/parallel/flores200/{code}_Latn.devtest") for code in ("kab", "eng"))
    flags = ["--limit", rows, "--max-new-tokens", 16, "--no-card", "--out", OUT]
    keys = {"limit": rows, "max_new_tokens": 16, "update_cards": False}
    python = format_stage_call(
        "eval", models=[model], texts=[corpus], parallel=[{"own": own, "other": other}], **keys
    )
    return Job(
        ["eval", model, "--text", corpus, "--parallel", own, other, *flags], python, rows, "rows per task"
    )


def create_gguf_job(inputs: Inputs, get_output: GetOutput) -> Job:
    model = get_base_model(inputs, get_output)
    command = ["gguf", model, "--lang", "kab", "--out", OUT]
    return Job(command, format_stage_call("gguf", model=model, lang="kab"), 1, describe_model_size(inputs))


def create_chat_job(inputs: Inputs, get_output: GetOutput) -> Job:
    return create_server_job("chat", get_output("gguf"), describe_model_size(inputs))


def create_space_job(inputs: Inputs, get_output: GetOutput) -> Job:
    return Job(
        ["space", get_output("gguf"), "--out", OUT],
        format_stage_call("space", model=get_output("gguf")),
        1,
        describe_model_size(inputs),
    )


def create_push_job(inputs: Inputs, get_output: GetOutput) -> Job:
    python = f"from tiwizi.hub.publish import push\npush({get_output('gguf')!r}, 'me/model', 'v1.0.0')"
    return Job(
        ["push", get_output("gguf"), "me/model", "--version", "v1.0.0"],
        python,
        1,
        describe_model_size(inputs),
    )


FEATURES: dict[str, Callable[[Inputs, GetOutput], Job]] = {
    "help": lambda *_: Job(["--help"], "import tiwizi"),
    "normalize-kab": lambda inputs, _: create_normalize_job("kab", inputs.kabyle, len(inputs.kabyle_lines)),
    "normalize-fa": lambda inputs, _: create_normalize_job(
        "fa", inputs.write_lines("persian.txt", inputs.persian_lines), len(inputs.persian_lines)
    ),
    "decode-pdf": lambda inputs, _: create_decode_job(inputs, inputs.legacy_pdf),
    "decode-text": lambda inputs, _: create_decode_job(inputs, inputs.legacy_text),
    "profile": create_profile_job,
    "statistics": create_statistics_job,
    "build": create_build_job,
    "review": create_review_job,
    "instruct": create_instruct_job,
    "synth": create_synth_job,
    "curate": create_curate_job,
    "tokenizer-train": create_tokenizer_train_job,
    "tokenizer-extend": create_tokenizer_extend_job,
    "tokenizer-compare": create_tokenizer_compare_job,
    "pretrain": create_pretrain_job,
    "adapt": lambda inputs, get_output: create_tuning_job(
        "adapt", BASE, get_output("build"), inputs.select_by_size(1, 5)
    ),
    "sft": lambda inputs, get_output: create_tuning_job(
        "sft", get_base_model(inputs, get_output), get_output("instruct"), inputs.select_by_size(2, 5)
    ),
    "dpo": create_dpo_job,
    "merge": create_merge_job,
    "eval": create_eval_job,
    "gguf": create_gguf_job,
    "chat": create_chat_job,
    "space": create_space_job,
    "push": create_push_job,
    "demo": lambda *_: Job(["demo", "--out", OUT], "from tiwizi.chain.run import demo\ndemo(out)"),
}
SINGLE_SIZE_FEATURES = {"help", "merge", "demo"}
