import pytest
import yaml

from tests.support.sources import build_parquet, fetch_location, read_source_texts
from tiwizi.errors import TiwiziError


def format_card(**metadata):
    return f"---\n{yaml.safe_dump(metadata)}---\n"


def build_config(name, path):
    return {"config_name": name, "data_files": [{"split": "train", "path": path}]}


def test_a_dataset_is_read_at_one_commit_under_its_card_license(hub):
    first = hub.add(
        "dataset",
        "o/d",
        {"README.md": format_card(license="cc-by-4.0"), "a.parquet": build_parquet({"text": ["Azul."]})},
    )
    hub.add("dataset", "o/d", {"more/b.jsonl": '{"text": "Ih.", "extra": 1}'})
    assert read_source_texts("o/d") == ["Azul.", "Ih."]
    terms = fetch_location(f"o/d@{first}").input
    assert (terms.name, terms.revision, terms.licence) == ("o/d", first, "cc-by-4.0")
    assert read_source_texts(f"o/d@{first}") == ["Azul."]


@pytest.mark.parametrize(
    ("on_card", "stated", "used"),
    [
        ("cc-by-nc-4.0", "cc-by-4.0", "cc-by-nc-4.0"),
        ("mit", "cc-by-2.0-fr", "cc-by-2.0-fr"),
        ("mit", "unknown", "unknown"),
        ("other", "cc0-1.0", "cc0-1.0"),
        (None, None, "unknown"),
    ],
)
def test_the_stricter_of_the_card_and_recipe_licenses_applies(hub, on_card, stated, used):
    hub.add("dataset", "o/d", {"README.md": format_card(license=on_card), "a.txt": "Azul."})
    assert fetch_location("o/d", licence=stated).input.licence == used


def test_only_the_languages_config_is_downloaded(hub):
    configs = [
        build_config("20231101.kab", "20231101.kab/train-*"),
        build_config("20231101.fr", "20231101.fr/train-*"),
    ]
    files = {f"20231101.{code}/train-0.parquet": build_parquet({"text": [code]}) for code in ("kab", "fr")}
    hub.add("dataset", "o/d", {"README.md": format_card(configs=configs), **files})
    assert read_source_texts("o/d") == ["kab"]
    assert not any(".fr/" in request for request in hub.requests)
    assert read_source_texts("o/d", config="20231101.fr") == ["fr"]
    with pytest.raises(TiwiziError, match=r"did you mean '20231101\.kab'"):
        fetch_location("o/d", config="20231101.kb")
    with pytest.raises(TiwiziError, match="set 'config' to one of"):
        fetch_location("o/d", lang="fa")


def test_a_script_dataset_is_rejected_with_an_alternative(hub):
    hub.add("dataset", "o/voice", {"voice.py": "raise SystemExit", "README.md": "x", "stats.json": "{}"})
    with pytest.raises(TiwiziError, match=r"^o/voice is built by a script.*o/voice@refs/convert/parquet"):
        fetch_location("o/voice")


def test_a_private_dataset_stays_private(hub):
    hub.add("dataset", "o/d", {"README.md": format_card(license="mit"), "a.txt": "Azul."}, private=True)
    assert fetch_location("o/d").input.private


def test_a_failing_hub_is_retried_and_then_the_cache_is_used(hub, capsys):
    hub.add("dataset", "o/d", {"a.txt": "Azul."})
    hub.fail("GET /api/datasets", 503, times=2)
    assert read_source_texts("o/d") == ["Azul."]
    hub.fail("", 503)
    assert read_source_texts("o/d") == ["Azul."]
    assert "is unreachable" in capsys.readouterr().err
    with pytest.raises(TiwiziError, match=r"^mine: .*kept answering 503"):
        fetch_location("o/other", name="mine")


def test_a_missing_dataset_is_named(hub):
    with pytest.raises(TiwiziError, match=r"^mine: o/none: no such \w+, and no such repository"):
        fetch_location("o/none", name="mine")


def test_files_beyond_the_truncated_siblings_are_read(hub):
    hub.max_siblings = hub.page_size = 2
    hub.add("dataset", "o/d", {f"{index}/a.txt": f"Azul {index}." for index in range(5)})
    assert read_source_texts("o/d") == [f"Azul {index}." for index in range(5)]


def test_a_gated_dataset_is_not_publishable_and_a_renamed_one_is_followed(hub):
    hub.add("dataset", "o/old", {"README.md": format_card(license="mit"), "a.txt": "Azul."}, gated=True)
    hub.rename("dataset", "o/old", "o/new")
    terms = fetch_location("o/old").input
    assert (terms.publishable, terms.private, terms.repository.visibility) == (False, False, "gated")


def test_a_retry_waits_for_the_rate_limit_reset(hub, monkeypatch):
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    hub.rate_limit_reset = 120
    hub.add("dataset", "o/d", {"a.txt": "Azul."})
    hub.fail("GET /api/datasets", 429, times=1)
    assert read_source_texts("o/d") == ["Azul."]
    assert delays == [120]
