import json
import logging
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiwizi.decisions import (
    Decisions,
    DocumentDecision,
    RowDecision,
    apply_decisions,
    get_decisions_path,
    read_decisions,
    save_decision,
    summarize_decisions,
)
from tiwizi.errors import TiwiziError
from tiwizi.utils.logging import logger


def make_event(second, action, row="a", text="old", edited=None, **fields):
    time = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
    return RowDecision(time=time, action=action, row=row, texts=[text], edited=edited and [edited], **fields)


def get_effect(events, row="a", private=False, document="book"):
    rows = pl.DataFrame({"id": [row], "source": "shelf", "document": document, "private": private})
    return apply_decisions(Decisions(events), rows).row(0, named=True)


def test_the_latest_decision_wins_and_a_reset_cancels_all():
    events = [make_event(1, "drop"), make_event(2, "edit", edited="new"), make_event(3, "keep")]
    assert get_effect(events[:1])["is_dropped"]
    assert (get_effect(events)["is_approved"], get_effect(events)["edited"]) == (True, ["new"])
    assert not Decisions([*events, make_event(4, "reset")])


def test_a_decision_on_an_edited_row_reaches_its_source_row():
    events = [make_event(1, "edit", edited="new"), make_event(2, "edit", "b", "new", "newer", original="a")]
    assert get_effect(events)["edited"] == ["newer"]
    assert get_effect([*events, make_event(3, "drop", "c", "newer", original="a")])["is_dropped"]
    assert not get_effect([*events, make_event(3, "reset", "c", "newer", original="a")])["decision_keys"]
    assert summarize_decisions(Decisions(events), ["row a"]).unmatched == 0


def test_a_private_edit_is_saved_apart_and_never_reaches_a_public_row(tmp_path):
    event = make_event(1, "edit", edited="secret", private=True)
    save_decision(tmp_path / "corpus", event)
    assert [path.name for path in tmp_path.iterdir()] == ["corpus.decisions.private.jsonl"]
    assert get_effect([event], private=True)["edited"] == ["secret"]
    assert get_effect([event], private=False)["edited"] is None


def test_dropping_a_document_overrides_keeping_its_row():
    events = [DocumentDecision(action="drop", source="shelf", document="book"), make_event(10**9, "keep")]
    assert get_effect(events)["is_dropped"]
    assert not get_effect(events, document="other")["is_dropped"]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["keep", "drop", "reset"]))), st.randoms())
def test_merging_ignores_order_and_repeats(entries, generator):
    events = [make_event(*entry) for entry in entries]
    merged = generator.sample(events * 2, 2 * len(events))
    assert Decisions(merged).compute_fingerprint() == Decisions(events).compute_fingerprint()


def test_every_file_beside_the_release_is_read_however_it_was_saved(tmp_path):
    release = tmp_path / "corpus [1]"
    lines = [make_event(1, "drop", row, "one\u2028two").model_dump_json() for row in "abcd"]
    get_decisions_path(release).write_text(f"\ufeff{lines[0]}\r\n\r\n\ufeff{lines[1]}", encoding="utf-8")
    (tmp_path / "corpus [1].decisions (Tiziri).jsonl").write_text(lines[2], encoding="utf-16")
    (tmp_path / "other.decisions.jsonl").write_text(lines[3], encoding="utf-8")
    save_decision(release, make_event(2, "keep", "e"))
    assert sorted(read_decisions(release).rows) == ["row a", "row b", "row c", "row e"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "newer Tiwizi"),
        ({"licence": "cc0-1.0"}, "licence"),
        ({"action": "edit"}, "edited must be set"),
        ({"action": "edit", "edited": [" "]}, "non-empty"),
        ({"texts": []}, "texts"),
        (None, "invalid JSON"),
    ],
)
def test_an_invalid_line_is_named(tmp_path, change, cause):
    fields = make_event(1, "keep").model_dump(mode="json")
    line = json.dumps(fields | change) if change else "<<<<<<< HEAD"
    get_decisions_path(tmp_path / "corpus").write_text(f"{json.dumps(fields)}\n{line}\n")
    with pytest.raises(TiwiziError, match=f"line 2.*{cause}"):
        read_decisions(tmp_path / "corpus")


def test_the_summary_has_the_wilson_interval_and_lists_unmatched_decisions(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    events = [make_event(1, "drop" if row < 10 else "keep", str(row), sampled=True) for row in range(100)]
    decisions = Decisions([*events, make_event(1, "drop", "gone", "Azul")])
    with caplog.at_level(logging.WARNING):
        summary = summarize_decisions(decisions, [event.key for event in events])
    assert summary.sample.model_dump() == {"rows": 100, "errors": 10, "low": 0.0552, "high": 0.1744}
    assert (summary.kept, summary.dropped, summary.unmatched) == (90, 10, 1)
    assert "dropped row 'Azul'" in caplog.text
