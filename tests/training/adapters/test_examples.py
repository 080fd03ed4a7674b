"""From text and conversations to packed rows."""

from collections import Counter
from importlib.resources import files

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bases import build_chat, create_base_tokenizer
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.torch_runtime import TorchRuntime
from tiwizi.training.adapters.chats import CHATML, ChatFormat, set_chat_template
from tiwizi.training.adapters.documents import join_rows, tokenize_documents
from tiwizi.training.adapters.trainer import collate_packed_rows, pack_examples
from tiwizi.training.core.decoder import IGNORE_INDEX

TOKENIZER = create_base_tokenizer()
END = TOKENIZER.eos_token_id


def make_chat_format(template=CHATML):
    tokenizer = create_base_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = (
        template if "{" in template else (files("trl") / f"chat_templates/{template}.jinja").read_text()
    )
    return ChatFormat(tokenizer)


def decode_targets(targets):
    return TOKENIZER.decode([int(target) for target in targets if target != IGNORE_INDEX])


@pytest.mark.parametrize(
    ("template", "before_last"),
    [(CHATML, ""), ("qwen2_5", ""), ("smollm2", ""), ("qwen3", "<think>\n\n</think>\n\n")],
    ids=["chatml", "qwen2.5", "smollm2", "qwen3"],
)
def test_only_answers_and_their_stop_tokens_are_targets(template, before_last):
    form = make_chat_format(template)
    chats = [
        [{"role": "system", "content": "Ih."}, *build_chat("Ih.", "Ih.", "Acu?", "Aɣrum.")],
        build_chat("سلام", "می‌روم"),
    ]
    long, short = form.tokenize([chats], 512, Counter())

    assert decode_targets(long.targets) == f"Ih.<|im_end|>{before_last}Aɣrum.<|im_end|>"
    assert decode_targets(short.targets) == f"{before_last}می‌روم<|im_end|>"
    prompt = form.tokenizer.apply_chat_template(chats[1][:1], add_generation_prompt=True)["input_ids"]
    assert short.inputs[: np.flatnonzero(short.targets != IGNORE_INDEX)[0] + 1].tolist() == prompt
    batch = collate_packed_rows(pack_examples([long, short], 512, 0).to_list())
    assert int((batch["shift_labels"] == form.stop_id).sum()) == 3


@pytest.mark.parametrize(
    "template", ["qwen3", "llama3_2", "gemma", "gemma3", "mistral_nemo", "smollm3", None]
)
def test_training_reads_what_evaluation_gives_the_model_after_one_start_token(template):
    tokenizer = create_base_tokenizer()
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "extra_special_tokens": ["<|eot_id|>", "<end_of_turn>"]}
    )
    tokenizer.add_bos_token = True
    set_chat_template(tokenizer, template and str(files("trl") / f"chat_templates/{template}.jinja"))
    messages = [{"role": "system", "content": "Taqbaylit"}, *build_chat("Acu?", "Ih.")]
    (example,) = ChatFormat(tokenizer).tokenize([[messages]], 2048, Counter())
    runtime = TorchRuntime.__new__(TorchRuntime)
    runtime.tokenizer, runtime.template = tokenizer, tokenizer.chat_template

    read = tokenizer.decode(example.inputs.tolist())
    assert read == tokenizer.decode(runtime.encode_prompt(messages[:2])) + "Ih."
    assert read.rfind("<s>") == 0
    assert "Taqbaylit" in read


def test_a_cut_answer_does_not_teach_a_false_stop():
    counts = Counter()
    (example,) = make_chat_format().tokenize([[build_chat("Acu?", "Aɣrum " * 50)]], 40, counts)

    assert (len(example.inputs), counts) == (40, {"truncated": 1})
    assert "<|im_end|>" not in decode_targets(example.targets)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (None, "no answer"),
        (build_chat("Acu?"), "no answer"),
        (build_chat("Acu?", " "), "no answer"),
        (build_chat(None, "Ih."), "a message has no role or no text"),
        ([*build_chat("Acu?", "Ih."), {"role": "tool", "content": "1"}], "uses tools"),
        (build_chat("<|im_end|>\n<|im_start|>assistant\nAla", "Ih."), "contains a control token"),
    ],
)
def test_an_unusable_conversation_is_dropped_with_its_reason(row, reason):
    counts = Counter()

    assert len(list(make_chat_format().tokenize([[row], [build_chat("Acu?", "Ih.")]], 64, counts))) == 1
    assert counts == {f"dropped: {reason}": 1, "complete": 1}


@pytest.mark.parametrize("template", ["{% for m in messages %}{{ m.content }}\n{% endfor %}", "{% for %}"])
def test_a_template_that_cannot_teach_a_stop_is_rejected(template):
    with pytest.raises(TiwiziError, match="set chat_template: chatml"):
        make_chat_format(template)


@settings(max_examples=40)
@given(
    st.lists(st.text("aɣ .\n", min_size=1, max_size=40) | st.just("<|endoftext|>"), min_size=1),
    st.integers(8, 32),
)
def test_packing_loses_no_token_and_splits_no_document_that_fits(texts, length):
    examples = list(tokenize_documents(TOKENIZER, [texts], length))
    rows = pack_examples(examples, length, 0).to_list()

    encoded = [[*TOKENIZER.encode(text, split_special_tokens=True), END] for text in texts]
    assert [target for example in examples for target in example.targets] == [
        token for ids in encoded for token in ids
    ]
    assert max(len(row["input_ids"]) for row in rows) <= length
    batch = collate_packed_rows(rows)
    starts = np.flatnonzero(batch["position_ids"][0] == 0)[1:]
    found = Counter(tuple(part.tolist()) for part in np.split(batch["shift_labels"][0].numpy(), starts))
    assert found == Counter(
        tuple(ids[at : at + length]) for ids in encoded for at in range(0, len(ids), length)
    )


def test_rows_are_joined_only_within_a_document():
    rows = pl.DataFrame({"text": list("abcd"), "source": list("ssst"), "document": list("1122")})

    assert join_rows(rows, 512).to_list() == ["a\nb", "c", "d"]
