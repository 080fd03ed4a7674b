import json
from pathlib import Path

import pytest

import tiwizi.cards
from tiwizi.details import DETAILS_TYPES, GgufDetails, MergeDetails, PretrainDetails, TokenizerDetails
from tiwizi.errors import TiwiziError
from tiwizi.manifest import Manifest, parse_manifest


def test_details_round_trip_with_unknown_keys_and_without_defaults():
    shape = {"architecture": "llama", "layers": 2, "width": 8, "vocabulary": 9, "context": 4, "heads": [1]}
    details = {"replayed": 0, "shape": shape, "later": {"key": None}}
    text = Manifest(kind="model", title="Model", details=details).to_json()
    manifest = parse_manifest(text.encode(), "model")
    assert manifest.get_details(PretrainDetails).shape.layers == 2
    assert json.dumps(json.loads(manifest.to_published().to_json())["details"]) == json.dumps(details)


def test_a_model_and_a_dict_give_the_same_manifest():
    values = {"adapter": "a", "merge_distance": 0.1, "chat": True}
    typed, untyped = (
        Manifest(kind="model", card="merged", title="Model", details=details)
        for details in (MergeDetails(**values), values)
    )
    assert typed == untyped and typed.to_json() == untyped.to_json()


def test_details_of_another_kind_are_an_error():
    manifest = Manifest(kind="tokenizer", title="Tokenizer")
    assert manifest.get_details(TokenizerDetails).method is None
    with pytest.raises(TiwiziError, match="has no GgufDetails"):
        manifest.get_details(GgufDetails)


def test_every_card_template_has_a_details_type():
    templates = Path(tiwizi.cards.__file__).parent.glob("*.jinja")
    names = {path.name.partition(".")[0] for path in templates if "{% extends" in path.read_text("utf-8")}
    assert names == set(DETAILS_TYPES)
