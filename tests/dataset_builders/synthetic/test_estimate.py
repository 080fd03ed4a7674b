"""The first estimate against a server that bills by Qwen's tokenizer."""

import base64
import json
import re
from itertools import cycle, islice

import pytest

from tests.support.llm import Answer
from tiwizi.dataset_builders.synthetic.estimate import ASSUMED_YIELD, estimate_curate, estimate_synth
from tiwizi.dataset_builders.synthetic.filters import Judge
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import CurateRecipe, SynthRecipe
from tiwizi.dataset_builders.synthetic.rows import Row
from tiwizi.dataset_builders.synthetic.sampling_plan import RequestBuilder
from tiwizi.profiles import load_profile

PRETOKENIZER = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEXTS = {"fa": "fa/instructions-4007.jsonl", "kab": "kab/parallel/flores200/kab_Latn.devtest"}


@pytest.fixture(scope="module")
def count_tokens(data):
    tiktoken = pytest.importorskip("tiktoken")
    lines = (data / "tokenizers/qwen.tiktoken").read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    encoding = tiktoken.Encoding("qwen", pat_str=PRETOKENIZER, mergeable_ranks=ranks, special_tokens={})
    return lambda *texts: sum(len(encoding.encode(text)) for text in texts)


def count_judge_tokens(recipe, rows, count_tokens):
    judge = Judge(recipe.judge, load_prompts(load_profile(recipe.lang)), None)
    return sum(count_tokens(request.system, request.user) + 13 for request in map(judge.build_request, rows))


@pytest.mark.parametrize("lang", TEXTS)
def test_the_synth_estimate_is_at_most_slightly_high_for_answers_of_the_requested_length(
    data, count_tokens, tmp_path, lang
):
    lines = (data / TEXTS[lang]).read_text(encoding="utf-8").splitlines()
    words = cycle(" ".join(json.loads(line)["output"] if lang == "fa" else line for line in lines).split())
    (tmp_path / "prompts.yaml").write_text("difficulties: {easy: {brief: easy}}")
    recipe = SynthRecipe(lang=lang, models=["a"], judge="judge", rows=144, prompts=tmp_path / "prompts.yaml")
    builder, tokens_in, tokens_out, rows = RequestBuilder(recipe), 0, 0, []

    def take_words(count):
        return " ".join(islice(words, count))

    for slot in map(builder.plan.get_slot, range(recipe.rows)):
        [request], task = builder.build_requests(slot), builder.prompts.tasks[slot.task]
        length = int(re.search(r"about (\d+) words", request.user)[1])
        first, *later = [(take_words(40), take_words(length)) for _ in range(3 if task.turns else 1)]
        rows.append(row := Row(first[0], take_words(150 * task.input), first[1], later))
        reply = {"instruction": row.instruction, "input": row.input, "output": row.output}
        reply |= (
            {"follow_ups": [{"instruction": turn[0], "output": turn[1]} for turn in later]} if later else {}
        )
        tokens_in += count_tokens(request.system, request.user) + 13
        tokens_out += count_tokens(Answer(reply).build_body()["choices"][0]["message"]["content"])
    generator, judge = estimate_synth(recipe, tmp_path / "set")
    estimated = (generator.tokens_in, generator.tokens_out, judge.tokens_in)
    billed = (tokens_in, tokens_out, count_judge_tokens(recipe, rows, count_tokens))
    ratios = [ASSUMED_YIELD * estimate / bill for estimate, bill in zip(estimated, billed, strict=True)]
    assert ratios == pytest.approx([1.12] * 3, abs=0.17)


def test_the_curate_estimate_is_at_most_slightly_high_on_real_rows(data, count_tokens, tmp_path):
    lines = (data / TEXTS["fa"]).read_text(encoding="utf-8").splitlines()[::10]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines), encoding="utf-8")
    recipe = CurateRecipe(lang="fa", sources=[tmp_path / "rows.jsonl"], judge="judge")
    rows = [Row(record["instruction"], output=record["output"]) for record in map(json.loads, lines)]
    [judge] = estimate_curate(recipe)
    assert 1 <= judge.tokens_in / count_judge_tokens(recipe, rows, count_tokens) <= 1.2
