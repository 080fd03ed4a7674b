from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.llm import Answer, LlmServer
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import SynthRecipe
from tiwizi.dataset_builders.synthetic.sampling_plan import RequestBuilder, SamplingPlan
from tiwizi.dataset_builders.synthetic.topics import Domain, find_builtin_tree, read_domains, read_tree
from tiwizi.errors import TiwiziError
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile

PERSIAN = load_profile("fa")
TREE, PROMPTS = read_tree(find_builtin_tree(PERSIAN)), load_prompts(PERSIAN)
DOMAINS = read_domains(find_builtin_tree(PERSIAN))


def test_the_persian_tree_is_wide_and_spelt_as_the_normaliser_would():
    subtopics = [name for names in TREE.values() for name in names]
    assert len(TREE) == 51
    assert len(set(subtopics)) == len(subtopics) >= 400
    normalize = Normalizer(PERSIAN)
    assert [name for name in (*TREE, *subtopics) if normalize(name) != name] == []


def make_slots(row_count, domains=DOMAINS, **keys):
    plan = SamplingPlan(SynthRecipe(**{"lang": "fa", "models": ["a"]} | keys), PROMPTS, domains)
    return list(map(plan.get_slot, range(row_count)))


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(1, 400), st.integers(1, 4), st.integers(0, 9))
def test_any_number_of_rows_meets_the_weights(row_count, generator_count, seed):
    slots = make_slots(row_count, models=list("abcd")[:generator_count], seed=seed)
    counts = Counter(slot.task for slot in slots)
    assert all(abs(counts[name] - row_count * task.weight / 100) < 2 for name, task in PROMPTS.tasks.items())
    for dimension in ("length", "generator_index"):
        counts = Counter(getattr(slot, dimension) for slot in slots).values()
        assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize(
    "domains", [DOMAINS, {"Sea": Domain(subtopics=["boats"])}], ids=["built in", "plain"]
)
def test_a_quarter_of_the_plan_is_multi_turn_and_tasks_and_personas_fit_the_domain(domains):
    slots = make_slots(1000, domains)
    assert sum(PROMPTS.tasks[slot.task].turns for slot in slots) == pytest.approx(250, abs=3)
    for slot in slots:
        assert slot.task in domains[slot.domain].tasks or not PROMPTS.tasks[slot.task].specialized
        assert slot.persona in (domains[slot.domain].askers or PROMPTS.askers)
    assert len({slot.subtopic for slot in slots}) == sum(len(domain.subtopics) for domain in domains.values())
    assert {slot.style for slot in slots} == PROMPTS.styles.keys()
    assert all(
        {slot.task, slot.register, slot.difficulty}.isdisjoint(PROMPTS.styles[slot.style].excludes)
        for slot in slots
    )
    assert {(slot.task, slot.difficulty) for slot in slots}.isdisjoint({("safety", "hard")})


def test_task_weights_override_the_built_in_ones():
    slots = make_slots(
        40, {"Sea": Domain(subtopics=["boats"])}, tasks=["code", "chat"], task_weights={"code": 27}
    )
    assert Counter(slot.task for slot in slots) == {"code": 30, "chat": 10}
    with pytest.raises(TiwiziError, match="weight > 0"):
        make_slots(1, tasks=["chat"], task_weights={"chat": 0})


def test_a_second_attempt_keeps_the_cell_and_changes_subtopic_and_generator():
    plan = SamplingPlan(SynthRecipe(lang="fa", models=["a", "b"]), PROMPTS, DOMAINS)
    first, second = (plan.get_slot(7, attempt) for attempt in (0, 1))
    assert (first.domain, first.task, first.length) == (second.domain, second.task, second.length)
    assert first.subtopic != second.subtopic
    assert first.generator_index != second.generator_index


def test_a_model_adds_domains_to_a_copy_and_leaves_the_rest(cli, tmp_path):
    def names(body):
        return {
            "names": ["ورزش", "دريانوردي"] if "broad" in body["messages"][0]["content"] else ["لنج ها", "no"]
        }

    path = tmp_path / "topics.yaml"
    assert cli("topics", "--lang", "fa", "--out", path).code == 0
    assert "already exists" in cli("topics", "--lang", "fa", "--out", path).err
    with LlmServer(names) as server:
        flags = ["--model", f"m@{server.url}", "--domain", "ماهیگیری", "--new-domains", 1]
        cli("topics", "--lang", "fa", "--out", path, *flags)
    assert read_tree(path) == TREE | {name: ["لنج\u200cها", "no"] for name in ("ماهیگیری", "دریانوردی")}
    assert path.read_text(encoding="utf-8").startswith("# Persian domains")


def test_a_grown_tree_plans_the_proposed_personas_and_specialized_tasks(cli, tmp_path):
    def propose(body):
        prompt = body["messages"][0]["content"]
        if '"askers"' not in prompt:
            return {"names": ["basics"]}
        tasks = ["Code", "an unknown task"] if "Software" in prompt else ["advice"]
        return {"askers": [f"one who needs {tasks[0]}", " "], "tasks": tasks}

    path = tmp_path / "tree.yaml"
    with LlmServer(propose) as server:
        cli(
            "topics",
            "--lang",
            "fa",
            "--out",
            path,
            "--model",
            f"m@{server.url}",
            "--domain",
            "Software",
            "Sea",
        )
    plan = RequestBuilder(SynthRecipe(lang="fa", models=["m"], topics=str(path))).plan
    slots = [slot for slot in map(plan.get_slot, range(100)) if plan.tasks[slot.task].specialized]
    assert {(slot.domain, slot.task, slot.persona) for slot in slots} == {
        ("Software", "code", "one who needs Code"),
        ("Sea", "advice", "one who needs advice"),
    }
    assert plan.unlisted_tasks == ["creative", "reasoning", "safety", "benign"]


def test_a_slow_model_is_retried_after_the_timeout(cli, tmp_path):
    with LlmServer(lambda _: Answer({"names": ["boats"]}, delay=3 * (len(server.bodies) == 1))) as server:
        flags = ["--model", f"m@{server.url}", "--domain", "Sea", "--timeout", 0.3]
        cli("topics", "--lang", "fa", "--out", tmp_path / "tree.yaml", *flags)
    assert len(server.bodies) > 1


@pytest.mark.parametrize("text", ["Food: []", "Food: bread", "- Food", "{}"])
def test_an_invalid_tree_names_its_file(tmp_path, text):
    (tmp_path / "tree.yaml").write_text(text)
    with pytest.raises(TiwiziError, match=r"tree\.yaml"):
        read_tree(tmp_path / "tree.yaml")


@pytest.mark.parametrize("text", ["\ufeffFood:\r\n- bread\r\n", "{Food: [bread]}", "  Food:\n  - bread\n"])
def test_a_tree_grows_however_it_was_written(cli, tmp_path, text):
    (path := tmp_path / "tree.yaml").write_bytes(text.encode())
    with LlmServer(lambda _: {"names": ["boats"]}) as server:
        cli("topics", "--lang", "fa", "--out", path, "--model", f"m@{server.url}", "--domain", "Sea")
    assert read_tree(path) == {"Food": ["bread"], "Sea": ["boats"]}
