import json
import random
import subprocess
import sys
import time
import zlib

import pytest

from tests.support.instructions import (
    build_scores,
    create_model_handler,
    read_rejected_rows,
    read_released_rows,
    write_example,
)
from tests.support.llm import Answer, LlmServer
from tiwizi.release import read_manifest

pytestmark = pytest.mark.usefixtures("toy_encoder")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "set"


def build_arguments(server, out, rows, *flags):
    return ["synth", "--lang", "fa", "--base-url", server.url, "--rows", rows, "--out", out, *flags]


@pytest.fixture
def synth(cli, out):
    return lambda server, rows, *flags: cli(
        *build_arguments(server, out, rows, "--model", "a", "--judge", "judge", *flags)
    )


def count_evolved(out):
    return read_released_rows(out).filter(difficulty="hard").height


def score_by_hash(material):
    return build_scores(2 + zlib.crc32(json.dumps(material).encode()) % 4)


def test_the_requested_row_count_is_kept_and_the_plan_stays_balanced(synth, out):
    def write_unreliably(body):
        random_value = random.Random(body["messages"][-1]["content"]).random()
        if random_value < 0.06:
            return "Sure! Here is an example."
        if random_value > 0.92:
            return write_example(body) | {"instruction": body["messages"][-1]["content"]}
        if random_value < 0.12:
            return write_example(body) | {"output": "هذا الجواب مكتوب باللغة العربية في الكتاب"}
        return Answer(write_example(body), delay=random_value / 100)

    with LlmServer(create_model_handler(write_unreliably)) as server:
        result = synth(server, 64, "--model", "b", "--price", "a=1,2", "--price", "b=1,2")
    assert result.code == 0, result.err
    rows = read_released_rows(out)
    assert rows.height == 64
    assert rows["task"].n_unique() >= 23
    assert rows["domain"].n_unique() >= 48
    assert 14 <= sum(len(messages) > 3 for messages in rows["messages"].to_list()) <= 18
    assert (set(rows["generator"]), set(rows["judge"])) == ({"a", "b"}, {"judge"})
    assert set(rows["split"]) == {"train", "validation", "test"}
    chat = rows.filter(task="chat")["messages"].to_list()[0]
    assert [message["role"] for message in chat] == ["user", "assistant"] * 2
    assert {row["reason"] for row in read_rejected_rows(out)} - {"invalid JSON"} == {
        "malformed reply",
        "wrong language",
        "copies the brief",
    }
    card = (out / "README.md").read_text(encoding="utf-8")
    assert all(
        words in card for words in ("Language models wrote", "scored each row", "## Cost", "funnel.svg")
    )
    alpaca = json.loads((out / "alpaca/train.json").read_text(encoding="utf-8"))
    assert len(alpaca) == rows.filter(split="train").height
    assert any(record["input"] for record in alpaca)


def test_the_release_is_pushed_without_replies_rejects_key_or_address(synth, cli, out, hub, monkeypatch):
    from datasets import load_dataset
    from huggingface_hub import list_repo_files

    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret-key")
    with LlmServer(create_model_handler(judge=score_by_hash)) as server:
        result = synth(server, 12)
    assert cli("push", out, "someone/persian", "--version", "v1.0.0").code == 0
    assert not [name for name in list_repo_files("someone/persian", repo_type="dataset") if "jsonl" in name]
    assert sum(map(len, load_dataset("someone/persian", revision="v1.0.0").values())) == 12
    written = b"".join(path.read_bytes() for path in out.parent.glob("set*/**/*") if path.is_file())
    for secret in ("sk-very-secret-key", server.url):
        assert secret.encode() not in written
        assert secret not in result.out + result.err


@pytest.mark.parametrize("directory", ["/home/dihya/", "C:\\Users\\dihya\\", "./dihya/"])
def test_a_model_that_is_served_under_its_path_is_published_without_the_directory(cli, out, directory):
    writer, judge = f"{directory}a.gguf", f"{directory}judge"
    with LlmServer(lambda body: build_scores(5) if body["model"] == judge else write_example(body)) as server:
        cli(*build_arguments(server, out, 2, "--model", writer, "--judge", judge, "--price", f"{judge}=1,2"))
    assert read_released_rows(out).select("generator", "source", "judge").unique().rows() == [
        ("a.gguf", "a.gguf", "judge")
    ]
    assert "dihya" not in (out / "manifest.json").read_text(encoding="utf-8")


def test_the_estimate_counts_the_calls_that_a_changed_recipe_still_needs(synth, cli, out):
    def get_estimate(*flags):
        return cli(*build_arguments(server, out, 20, "--model", "a", "--dry-run", *flags)).out

    with LlmServer(create_model_handler()) as server:
        synth(server, 20)
    assert "about 0 calls" in get_estimate("--judge", "judge")
    assert "judge: 25 calls, 2,500 tokens in, 1,250 out" in get_estimate("--judge", "judge", "--rows", 40)
    assert "a: 0 calls" in get_estimate("--judge", "other")
    assert "other: 20 calls" in get_estimate("--judge", "other")


def test_the_order_of_arrival_does_not_change_the_set(cli, tmp_path):
    def write_duplicates(body):
        brief = body["messages"][-1]["content"]
        common = {"messages": [{"content": f"the user supplies follow_ups {len(brief) % 40}"}]}
        return Answer(write_example(common), delay=random.random() / 100)

    with LlmServer(create_model_handler(write_duplicates)) as server:
        for name, concurrency in (("one", 2), ("other", 40)):
            cli(*build_arguments(server, tmp_path / name, 20, "--model", "a", "--concurrency", concurrency))
    assert read_released_rows(tmp_path / "one").equals(read_released_rows(tmp_path / "other"))
    assert "duplicate" in {row["reason"] for row in read_rejected_rows(tmp_path / "one")}


def test_a_changed_threshold_makes_no_call_until_asked_to_top_up(synth, out):
    with LlmServer(create_model_handler(judge=score_by_hash)) as server:
        synth(server, 20)
        request_count = len(server.bodies)
        for flags in (["--min-score", 2], ["--threshold", 0.75], []):
            synth(server, 20, *flags)
            assert read_released_rows(out).height == 20
        stricter = synth(server, 20, "--min-score", 4.5)
        assert (len(server.bodies), stricter.code) == (request_count, 0)
        assert 0 < read_released_rows(out).height < 20
        assert "--top-up" in stricter.err
        assert read_manifest(out).complete
        synth(server, 20, "--min-score", 4.5, "--top-up")
    assert read_released_rows(out)["score"].to_list() == [5] * 20
    assert len({json.dumps(body) for body in server.bodies}) == len(server.bodies)


def test_more_rows_and_another_generator_pay_only_for_the_new_rows(synth, out):
    with LlmServer(create_model_handler()) as server:
        synth(server, 10)
        synth(server, 14, "--model", "b")
    assert (read_released_rows(out).height, len(server.bodies)) == (14, 28 + count_evolved(out))


def test_after_a_kill_the_replies_so_far_export_and_only_the_rest_are_requested(cli, out):
    def stall_fourth_call(body):
        return Answer(write_example(body), delay=60 if len(server.bodies) == 4 else 0)

    with LlmServer(stall_fourth_call) as server:
        arguments = build_arguments(
            server, out, 5, "--model", "a", "--concurrency", 1, "--task", "uncertainty"
        )
        run = subprocess.Popen([sys.executable, "-m", "tiwizi", *map(str, arguments)])
        while len(server.bodies) < 4 and run.poll() is None:
            time.sleep(0.02)
        run.kill()
        run.wait()
        assert cli(*arguments, "--export").code == 0
        assert (read_released_rows(out).height, len(server.bodies), read_manifest(out).complete) == (
            3,
            4,
            False,
        )
        cli(*arguments)
    assert (read_released_rows(out).height, len(server.bodies), read_manifest(out).complete) == (5, 6, True)


def test_a_budget_stops_the_run_and_releases_the_judged_rows(synth, out):
    prices = ["--price", "a=0,1000", "--price", "judge=0,1000", "--max-tokens", 50]
    with LlmServer(create_model_handler()) as server:
        stopped = synth(server, 200, *prices, "--budget", 6, "--concurrency", 2)
        assert (stopped.code, len(server.bodies) <= 120) == (1, True)
        assert "budget of $6" in stopped.err
        assert read_released_rows(out)["score"].null_count() == 0
        assert read_released_rows(out).height >= 50
        assert "stopped early" in (out / "README.md").read_text(encoding="utf-8")


def test_a_stopped_run_does_not_replace_a_larger_release(synth, out):
    empty = Answer("No money", 429, error={"code": "insufficient_quota"})
    with LlmServer(create_model_handler()) as server:
        synth(server, 12)
        server.answer = lambda body: empty if len(server.bodies) > 31 else build_scores(5)
        result = synth(server, 12, "--judge", f"other@{server.url}", "--concurrency", 1)
    assert (result.code, read_released_rows(out).height) == (1, 12)
    assert "out of credit" in result.err


def test_a_collapsed_yield_stops_early_with_the_reason(synth, out):
    with LlmServer(
        create_model_handler(
            lambda body: write_example(body) | {"output": "هذا الجواب مكتوب باللغة العربية في الكتاب"}
        )
    ) as server:
        result = synth(server, 5000)
    assert (result.code, out.exists()) == (1, False)
    assert "yield collapsed" in result.err
    assert "wrong language" in result.err
    assert len(server.bodies) < 120


def test_tasks_that_a_model_cannot_do_are_replaced_by_others(synth, out):
    with LlmServer(
        create_model_handler(lambda body: write_example(body) | {"input": "", "follow_ups": []})
    ) as server:
        assert synth(server, 100).code == 0
    assert read_released_rows(out).height == 100
    assert "summarise" not in read_released_rows(out)["task"]


def test_each_model_may_have_its_own_endpoint_and_gets_only_its_own_key(cli, out, monkeypatch):
    monkeypatch.setenv("WRITER_KEY", "key-of-the-writer")
    with LlmServer(write_example) as writer, LlmServer(create_model_handler()) as judge:
        cli(
            *build_arguments(
                writer, out, 3, "--model", "a", "--api-key-env", "WRITER_KEY", "--judge", f"judge@{judge.url}"
            )
        )
    assert read_released_rows(out).height == 3
    assert {headers["Authorization"] for headers in writer.headers} == {"Bearer key-of-the-writer"}
    assert {headers["Authorization"] for headers in judge.headers} == {"Bearer none"}


def test_the_batch_api_writes_and_judges(synth, out):
    with LlmServer(create_model_handler()) as server:
        synth(server, 40, "--batch")
    assert (read_released_rows(out).height, len(server.bodies), server.headers) == (
        40,
        80 + count_evolved(out),
        [],
    )
    assert len(server.batches) < 10


def test_a_dry_run_needs_no_key_and_leaves_nothing(cli, tmp_path):
    result = cli("synth", "persian", "--dry-run", "--price", "gpt-4.1=2,8", "--out", tmp_path / "set")
    assert "gpt-4.1: 5,000 calls" in result.out
    assert "--price gpt-4o-mini=IN,OUT" in result.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "exit_code", "message"),
    [
        (["--task", "sumarise"], 1, "did you mean 'summarise'"),
        (["--encoder", "other/encoder"], 2, "needs its own 'threshold'"),
        (["--price", "juge=1,2"], 2, "did you mean 'judge'"),
        (["--budget", 5], 1, "needs the price of a"),
        (["--topics", "absent.yaml"], 1, "absent.yaml"),
        (["--against", "absent.jsonl"], 1, "absent.jsonl"),
    ],
)
def test_a_bad_option_is_one_line_before_any_call(synth, flags, exit_code, message):
    with LlmServer(create_model_handler()) as server:
        result = synth(server, 5, *flags)
    assert (result.code, result.err.count("\n"), server.bodies) == (exit_code, 1, [])
    assert message in result.err


def test_a_language_with_only_a_profile_works(cli, tmp_path, out):
    (tmp_path / "profile.yaml").write_text(
        "code: zul_Latn\nname: Zulu\nletters: abcdefghijklmnopqrstuvwxyz\n"
    )
    answer = "Sawubona, nansi indlela yokwenza lokhu:\n```\nif x:\n    y  =  1\n```"
    with LlmServer(lambda _: {"instruction": "Ngicela ungisize namuhla ekuseni", "output": answer}) as server:
        cli(*build_arguments(server, out, 1, "--model", "a", "--task", "code", "--lang", tmp_path))
    assert "in Zulu" in server.bodies[0]["messages"][0]["content"]
    assert read_released_rows(out)["messages"].to_list()[0][1]["content"] == answer


def test_a_run_that_was_stopped_ends_with_the_same_calls_and_rows_as_one_that_was_not(cli, tmp_path):
    answer, flags = create_model_handler(judge=score_by_hash), ["--model", "a", "b", "--judge", "judge"]
    with LlmServer(answer) as whole:
        cli(*build_arguments(whole, tmp_path / "whole", 30, *flags))
    with LlmServer(lambda body: Answer("Pay", 402) if len(cut.bodies) in (25, 70) else answer(body)) as cut:
        codes = [cli(*build_arguments(cut, tmp_path / "cut", 30, *flags)).code for _ in range(3)]
    assert (codes, len(cut.bodies)) == ([1, 1, 0], len(whole.bodies) + 2)
    assert read_released_rows(tmp_path / "cut").equals(read_released_rows(tmp_path / "whole"))
