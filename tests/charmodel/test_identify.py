import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiwizi.charmodel.identify import load_identifier
from tiwizi.errors import TiwiziError
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.textfiles import read_lines

# Model-written.
KABYLE_CASES = {
    "Iḍelli nruḥ ɣer ssuq, nuɣ-d tazart d zzit.": "kab_Latn",
    "Azul!": "kab_Latn",
    "AZUL FELL-AWEN A YIMDUKAL": "kab_Latn",
    "Yewweḍ-d Emmanuel Macron ɣer Buckingham Palace iḍelli.": "kab_Latn",
    "Ass-a yelha lḥal.\nAzekka ad yewwet udfel.": "kab_Latn",
    "achou thkhedmedh assagi, our s3igh ara lweqth": "kab_Latn-chat",
    "Nous sommes allés au marché de Tizi Ouzou hier.": "fra_Latn",
    "We went to the market yesterday.": "eng_Latn",
    "inna yasn yasuɛ: mad righ ad skrɣ ɣ tgmmi nnun ɣilad": "shi_Latn",
    "Ăhaləs wa igla daɣ tănere fel ad yəgməy aman n imnas-net.": "taq_Latn",
    "Řexxu neccin nessiweř tmaziɣt di taddart-nneɣ mařa nexs.": "rif_Latn",
    "Вчера мы ходили на рынок": "und",
    "12 + 3 = 15": "und",
    "": "und",
}
PERSIAN_CASES = {
    "دیروز با دوستانم به بازار رفتیم.": "fas_Arab",
    "ديروز يك كتاب خوب خريدم.": "fas_Arab",
    "دستور git commit را در terminal اجرا کنید.": "fas_Arab",
    "ذهبت إلى السوق مع أصدقائي في الصباح.": "arb_Arab",
    "یمکن أن یکون هذا الکتاب فی المکتبة": "arb_Arab",
    "میں کل اپنے دوستوں کے ساتھ بازار گیا تھا۔": "urd_Arab",
    "زه پرون له خپلو ملګرو سره بازار ته لاړم.": "pus_Arab",
    "دوێنێ لەگەڵ هاوڕێکانم چووم بۆ بازاڕ.": "ckb_Arab",
    "We went to the market yesterday.": "eng_Latn",
}


@pytest.fixture(scope="module")
def kabyle():
    return load_identifier(load_profile("kab"))


@pytest.mark.parametrize(("language", "labels"), [("kab", KABYLE_CASES), ("fa", PERSIAN_CASES)])
def test_each_text_gets_its_language(language, labels):
    profile = load_profile(language)
    predictions = load_identifier(profile).identify(pl.Series(list(labels)))
    assert dict(zip(labels, predictions["language"], strict=True)) == labels
    assert predictions["keep"].to_list() == [label == profile.code for label in labels.values()]
    assert predictions["keep"].equals(predictions["score"] > 0.5, check_names=False)
    assert predictions["chat"].to_list() == [label.endswith("-chat") for label in labels.values()]


def test_no_rows_and_null_rows(kabyle):
    assert kabyle.identify(pl.Series([], dtype=pl.String)).shape == (0, 4)
    assert kabyle.identify(pl.Series([None, "Azul"]))["keep"].to_list() == [False, True]


@settings(max_examples=10)
@given(st.lists(st.sampled_from(list(KABYLE_CASES)) | st.text(max_size=20), min_size=1, max_size=4))
def test_a_prediction_does_not_depend_on_the_other_rows(kabyle, texts):
    alone = pl.concat(kabyle.identify(pl.Series([text])) for text in texts)
    assert kabyle.identify(pl.Series(texts)).equals(alone)
    assert alone["score"].is_between(0, 1).all()


def test_a_language_with_only_a_profile_has_no_identifier(tmp_path):
    (tmp_path / "profile.yaml").write_text("code: tok_Latn\nname: Toki Pona\nletters: aeijklmnopstuw\n")
    assert load_identifier(load_profile(tmp_path)) is None


@pytest.mark.parametrize(
    ("file", "skipped", "min_fraction", "max_fraction"),
    [
        ("kab/parallel/flores200/kab_Latn.devtest", 0, 0.985, 1),
        ("kab/parallel/tatoeba_challenge/eng-kab.kab", 0, 0.985, 1),
        ("kab/parallel/flores200/fra_Latn.devtest", 0, 0, 0.005),
        ("kab/parallel/tatoeba_challenge/fra-kab.fra", 0, 0, 0.005),
        ("kab/parallel/tatoeba_challenge/eng-kab.eng", 0, 0, 0.005),
        ("langid/shi_Latn.bible.txt", 1400, 0, 0.03),
        ("langid/shi_Latn.quran.txt", 0, 0, 0.03),
        ("langid/taq_Latn.flores.txt", 506, 0, 0.03),
    ],
)
def test_fraction_kept_of_held_out_text(data, kabyle, file, skipped, min_fraction, max_fraction):
    texts = Normalizer(load_profile("kab")).column(pl.Series(read_lines(data / file)[skipped:]))
    assert min_fraction <= kabyle.identify(texts)["keep"].mean() <= max_fraction


@pytest.mark.parametrize(("code", "expected"), [("kab_Latn", True), ("rif_Latn", False), ("shi_Latn", False)])
def test_the_summed_evidence_of_interface_strings_decides_their_document(data, kabyle, code, expected):
    lines = [
        line for line in read_lines(data / f"langid/{code}.mediawiki.txt") if any(map(str.isalpha, line))
    ]
    held_out = pl.Series(list(dict.fromkeys(lines))[1::2][:140])
    evidence = kabyle.compute_log_likelihoods(Normalizer(load_profile("kab")).column(held_out))
    documents = evidence.reshape(len(kabyle.labels), -1, 20).sum(axis=2)
    assert set(kabyle.classify(documents, kabyle.log_priors[:, None])["keep"]) == {expected}


@pytest.fixture(scope="module")
def fasttext_model(tmp_path_factory):
    """A real fastText file with GlotLID's labels, trained on two sentences."""
    fasttext = pytest.importorskip("fasttext")
    directory = tmp_path_factory.mktemp("glotlid")
    lines = "__label__kab_Latn ad nruḥ ɣer taddart\n__label__fra_Latn nous allons au village\n"
    (directory / "train.txt").write_text(lines * 200, encoding="utf-8")
    # With under ten threads, fastText leaves part of its input matrix as it found it in memory.
    model = fasttext.train_supervised(str(directory / "train.txt"), dim=10, lr=0.5, thread=11, verbose=0)
    model.save_model(str(directory / "model.bin"))
    return directory / "model.bin"


def test_glotlid_gives_the_same_columns_and_detects_chat(fasttext_model, monkeypatch):
    monkeypatch.setenv("TIWIZI_GLOTLID", str(fasttext_model))
    texts = ["ad nruḥ\nɣer taddart", "nous allons au village", "ad nrouh gher thaddarth", "42"]
    predictions = load_identifier(load_profile("kab"), "glotlid").identify(pl.Series(texts))
    assert predictions["language"].to_list() == ["kab_Latn", "fra_Latn", "kab_Latn-chat", "und"]
    assert predictions["keep"].to_list() == [True, False, False, False]
    assert predictions["score"][0] > 0.9 > 0.1 > predictions["score"][1]
    with pytest.raises(TiwiziError, match="does not support fas_Arab"):
        load_identifier(load_profile("fa"), "glotlid")


@pytest.mark.parametrize("foreign_count", [0, 12])
def test_a_long_text_is_read_in_full_unless_all_its_excerpts_agree(kabyle, foreign_count):
    native = "Ur ẓriɣ ara ma ad d-yas azekka ɣer taddart neɣ ad yeqqim deg wexxam-is. "
    foreign = "The committee will publish the results of the survey before the end of the year. "
    text = native * 2 + (foreign * foreign_count or native * 12) + native * 2
    assert kabyle.identify(pl.Series([text, foreign]))["keep"].to_list() == [not foreign_count, False]
