import hashlib

import pytest

from tests.support.sources import fetch_location, read_source_texts
from tiwizi.dataset_builders.sources import downloads
from tiwizi.errors import TiwiziError

BODY = b"Azul fell-awen.\n" * 100


def get_statuses(web):
    return [status for status, _ in web.requests]


def test_a_download_is_cached_until_it_changes(web):
    web.files["a.txt"] = BODY
    revisions = [fetch_location(f"{web.url}/a.txt").input.revision for _ in range(2)]
    assert revisions == [hashlib.sha256(BODY).hexdigest()] * 2
    web.files["a.txt"] = b"Ih.\n"
    assert read_source_texts(f"{web.url}/a.txt") == ["Ih."]
    assert get_statuses(web) == [200, 304, 200]
    assert web.requests[0][1]["User-Agent"].startswith("Tiwizi/")


def test_a_download_is_retried_and_resumed(web):
    web.files["a.txt"] = BODY
    web.faults += [503, "cut"]
    assert fetch_location(f"{web.url}/a.txt").parts[0].path.read_bytes() == BODY
    assert get_statuses(web) == [503, 200, 206]


def test_a_partial_download_of_a_changed_file_is_discarded(web):
    web.files["a.txt"] = BODY
    web.faults += ["cut", 429, 429]
    with pytest.raises(TiwiziError, match=r"^mine: .*a\.txt kept answering 429"):
        fetch_location(f"{web.url}/a.txt", name="mine")
    web.files["a.txt"] = b"Ih.\n" * 500
    assert set(read_source_texts(f"{web.url}/a.txt")) == {"Ih."}


def test_the_cache_is_used_after_a_server_error_but_not_after_404(web, capsys):
    web.files["a.txt"] = b"Azul.\n"
    fetch_location(f"{web.url}/a.txt")
    web.faults += [500] * 3
    assert read_source_texts(f"{web.url}/a.txt") == ["Azul."]
    assert "using the cached copy from" in capsys.readouterr().err
    web.files.clear()
    with pytest.raises(TiwiziError, match="answered 404"):
        fetch_location(f"{web.url}/a.txt")


def test_url_credentials_appear_in_no_error_or_input(web):
    url = web.url.replace("//", "//me:secret@") + "/a.txt?token=secret"
    with pytest.raises(TiwiziError) as error:
        fetch_location(url)
    web.files["a.txt"] = BODY
    assert "secret" not in str(error.value) + fetch_location(url).input.model_dump_json()


def test_a_web_page_and_an_oversized_file_are_rejected(web, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_DOWNLOAD_BYTES", 100)
    web.files |= {"view.txt": b"<html>Sign in</html>", "big.txt": BODY}
    with pytest.raises(TiwiziError, match="is a web page"):
        fetch_location(f"{web.url}/view.txt")
    with pytest.raises(TiwiziError, match="over the limit"):
        fetch_location(f"{web.url}/big.txt")


def test_the_user_agent_has_the_contact_url(web, monkeypatch):
    web.files["a.txt"] = BODY
    web.faults.append(403)
    with pytest.raises(TiwiziError, match="set TIWIZI_CONTACT_URL"):
        fetch_location(f"{web.url}/a.txt")
    monkeypatch.setenv("TIWIZI_CONTACT_URL", "https://example.org/tiddukla-ɣ\n")
    fetch_location(f"{web.url}/a.txt")
    assert "(https://example.org/tiddukla-%C9%A3; " in web.requests[-1][1]["User-Agent"]
