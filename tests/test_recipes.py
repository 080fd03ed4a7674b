import pytest

from tiwizi.errors import TiwiziError
from tiwizi.licenses import combine_licenses, may_publish, parse_license
from tiwizi.profiles import load_profile
from tiwizi.recipes import Location, Recipe, load_recipe, parse_yaml


class Part(Recipe):
    location: Location
    weight: float = 1


class Job(Recipe):
    parts: list[Part]
    steps: int = 10
    extra: Location | None = None


@pytest.fixture
def write_recipe(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "job.yaml").write_text(text, encoding=encoding)
        return tmp_path / "job.yaml"

    return write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parts: []\nstepz: 3", "unknown key 'stepz'; did you mean 'steps'"),
        ("parts: [{location: a, wieght: 2}]", "parts.0: unknown key 'wieght'; did you mean 'weight'"),
        ("parts: []\nsteps: many", "steps: Input should be a valid integer"),
        ("steps: 3", "'parts' is required"),
        ("parts: []\nparts: []", "line 2: 'parts' is given twice"),
        ("parts: [\n", "line 2"),
        ("", "key: value"),
        ("parts:\n\t- a", "line 2.*not tabs"),
        ("steps:\xa03\nparts: []", "no-break space"),
        ('parts: []\nextra: "C:\\Users"', "line 2.*Windows path"),
        ("```yaml\nparts: []\n```", "leave out the ``` lines"),
        ("parts: []\nextra: 2024", "extra: .*put it in quotes"),
        ("parts: []\x1b", "control character U.001B"),
    ],
)
def test_an_error_in_a_recipe_is_named(write_recipe, text, message):
    with pytest.raises(TiwiziError, match=message):
        load_recipe(Job, write_recipe(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_recipe_however_it_was_saved(write_recipe, encoding):
    path = write_recipe("parts: [{location: me/aɣbalu, weight: 2e-1}]\r\nsteps: 3", encoding)
    assert load_recipe(Job, path, {"steps": 5, "parts": None}) == Job(
        parts=[Part(location="me/aɣbalu", weight=0.2)], steps=5
    )


@pytest.mark.parametrize("text", ["no", "On", "010", "1:30", "2026-03-01", "="])
def test_a_scalar_that_yaml_1_1_would_convert_stays_text(write_recipe, text):
    job = load_recipe(Job, write_recipe(f"parts: []\nsteps: 010\nextra: {text}"))
    assert (job.extra, job.steps) == (text, 10)


def test_a_path_is_relative_to_the_recipe_unless_it_is_an_override(write_recipe, tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    job = load_recipe(Job, write_recipe("parts: [{location: a}]"), {"extra": "b"})
    assert (job.parts[0].location, job.extra) == (str(tmp_path / "a"), "b")


def test_a_manifest_gets_no_directory_and_no_secret(tmp_path):
    locations = [tmp_path / "books", "https://me:secret@host/a.txt?token=secret", "me/corpus@v1.0.0"]
    parts = Job(parts=[Part(location=location) for location in locations]).dump_portable()["parts"]
    assert [part["location"] for part in parts] == ["books", "https://host/a.txt", "me/corpus@v1.0.0"]


def test_a_builtin_name_is_found_or_suggested(write_recipe, tmp_path):
    write_recipe("parts: []")
    assert load_recipe(Job, "job", builtin=[tmp_path]).steps == 10
    with pytest.raises(TiwiziError, match="did you mean 'job'"):
        load_recipe(Job, "jobb", builtin=[tmp_path])


def test_a_language_is_an_alias_a_code_or_a_directory(tmp_path):
    assert load_profile("kab") == load_profile("kab_Latn") == load_profile("Kabyle")
    (tmp_path / "profile.yaml").write_text("code: ewe_Latn\nname: Ewe\nletters: abɖ", encoding="utf-8")
    assert load_profile(tmp_path).name == "Ewe"
    with pytest.raises(TiwiziError, match="did you mean 'kab'"):
        load_profile("kba")


def test_licenses_are_normalized_and_combine_to_the_most_restrictive():
    assert parse_license("CC BY-SA 4.0") == "cc-by-sa-4.0"
    with pytest.raises(TiwiziError, match=r"did you mean 'cc-by-4\.0'"):
        parse_license("cc-by4.0")
    assert combine_licenses(["cc0-1.0", "cc-by-sa-4.0", "mit"]) == "cc-by-sa-4.0"
    assert combine_licenses(["cc-by-nc-4.0", "cc-by-sa-4.0"]) == "cc-by-nc-sa-4.0"
    assert combine_licenses(["mit", "a licence of my own"]) == "unknown"
    assert [may_publish(name) for name in ("cc-by-nc-4.0", "cc-by-nd-4.0", "unknown")] == [True, False, False]


def chain_aliases(template, count):
    """YAML in which each value refers to the one before it, as `template` says."""
    values = ["{key: text}", *(template.replace("*", f"*a{index}") for index in range(count))]
    return "".join(f"a{index}: &a{index} {value}\n" for index, value in enumerate(values))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (chain_aliases("[*, *, *, *]", 30), "aliases expand to more than"),
        (chain_aliases("{<<: [*, *, *, *]}", 30), "aliases expand to more than"),
        (f"text: &text {'x' * 10_000}\ncopies: [{'*text, ' * 1000}]", "aliases expand to more than"),
        (chain_aliases("[*]", 2000), "nested more than 64 levels"),
        ("[" * 100 + "]" * 100, "nested more than 64 levels"),
        ("parts: &parts [*parts]", r"the alias \*parts is inside its own anchor"),
    ],
    ids=["lists", "merge keys", "long scalar", "deep aliases", "deep brackets", "cycle"],
)
def test_yaml_that_would_exhaust_time_or_memory_is_rejected(text, message):
    with pytest.raises(TiwiziError, match=rf"job.yaml, line \d+: .*{message}"):
        parse_yaml(text, "job.yaml")


def test_ordinary_aliases_and_merge_keys_work():
    values = parse_yaml("a: &terms {licence: mit}\nb: {<<: *terms, trust: 1}\nc: *terms", "job.yaml")
    assert (values["b"], values["c"]) == ({"licence": "mit", "trust": 1}, {"licence": "mit"})
