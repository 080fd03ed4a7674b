"""Stand-ins for the models of `synth` and `curate`: a writer, a judge and an encoder."""

import json
import random
import zlib

import numpy as np
import polars as pl
import pytest

from tiwizi.dataset_builders.synthetic.encoder import Encoder

TEXT = """کتاب خانه باران درخت کوه دریا شهر روستا مدرسه دانشجو پزشک بازار نان چای پنجره خیابان زمستان
تابستان پرنده ماهی باغ گل سفر قطار پول کار دوست خانواده کودک بازی ورزش آهنگ داستان نامه روزنامه آسمان
ستاره خورشید زمین آتش جنگل رودخانه کشاورز گندم برنج میوه لباس کفش ساعت هفته پرسش پاسخ اندیشه دانش"""
WORDS = TEXT.split()


def generate_persian(seed, words=12):
    """Return a sentence of `words` random Persian words, determined by `seed`."""
    chosen = random.Random(seed).choices(WORDS, k=words)
    return "این " + " را با ".join([" ".join(chosen[:3]), " ".join(chosen[3:])]) + " می\u200cخواهم"


def write_example(body):
    """Return the example that the request `body` specifies."""
    brief = body["messages"][-1]["content"]
    written = {
        "instruction": generate_persian(brief),
        "input": "",
        "output": generate_persian(brief + "answer", 25),
    }
    if "the user supplies" in brief:
        written["input"] = generate_persian(brief + "input", 8)
    if '"system":' in brief:
        written["system"] = generate_persian(brief + "system", 8)
    if "that JSON alone" in brief:
        written["output"] = json.dumps({"text": written["output"]}, ensure_ascii=False)
    if "text into English" in brief:
        written["output"] = (
            f"This is the English translation of the text number {zlib.crc32(brief.encode())}."
        )
    if "follow_ups" in brief:
        written["follow_ups"] = [
            {"instruction": generate_persian(brief + "2", 5), "output": generate_persian(brief + "3")}
        ]
    return written


def build_scores(score):
    return {"reason": "Checked."} | dict.fromkeys(
        ("correctness", "fluency", "relevance", "completeness"), score
    )


def answer_plainly(body):
    """Return a text that depends on the model and the messages of `body`."""
    return generate_persian(f"{body['model']} {body['messages']}", 25)


def prefer_longer(inputs):
    preferred = max(("first", "second"), key=lambda name: (len(inputs[name]), inputs[name]))
    return {"reason": "It is longer.", "preferred": preferred}


def create_model_handler(
    writer=write_example,
    judge=lambda inputs: build_scores(5),
    same=lambda inputs: False,
    prefer=prefer_longer,
):
    """Return a handler for `LlmServer`. `judge`, `same` and `prefer` receive the JSON of the prompt."""

    def answer(body):
        if body["model"] != "judge":
            return writer(body) if "response_format" in body else answer_plainly(body)
        inputs, _ = json.JSONDecoder().raw_decode(body["messages"][-1]["content"])
        if "conversation" in inputs:
            return prefer(inputs)
        return judge(inputs) if "example" in inputs else {"duplicate": same(inputs)}

    return answer


def embed_word_pairs(texts):
    vectors = np.zeros((len(texts), 512), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        words = text.split()
        for pair in zip(words, [*words[1:], ""], strict=True):
            vector[zlib.crc32(" ".join(pair).encode()) % len(vector)] += 1
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture
def toy_encoder(monkeypatch, tmp_path):
    """Cosines are the share of word pairs in common. Gives the list of the texts that were encoded."""
    encoded = []

    def compute(_, texts):
        encoded.extend(texts)
        return embed_word_pairs(texts)

    monkeypatch.setattr(Encoder, "compute", compute)
    monkeypatch.setattr("tiwizi.dataset_builders.synthetic.encoder.get_cache_directory", lambda _: tmp_path)
    return encoded


def read_released_rows(out):
    files = sorted(out.rglob("*.parquet"))
    frames = [pl.read_parquet(file).with_columns(split=pl.lit(file.name.split("-")[0])) for file in files]
    return pl.concat(frames)


def read_rejected_rows(out):
    lines = (out / "local/rejected.jsonl").read_text(encoding="utf-8").split("\n")
    return [json.loads(line) for line in lines if line]
