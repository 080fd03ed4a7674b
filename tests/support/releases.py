"""Small releases, written without running a stage."""

import polars as pl

from tiwizi.manifest import Input, Manifest
from tiwizi.release import create_release

OPEN = Input(name="proverbs", location="proverbs.txt", licence="cc-by-4.0")


def write_dataset(out, shards, inputs=(OPEN,), **fields):
    """`shards` are (config, split, source, texts); a source's rows are withheld as its input says."""
    by_name = {source.name: source for source in inputs}
    with create_release(out) as writer:
        for config, split, source, texts in shards:
            rows = pl.DataFrame({"text": texts, "source": source})
            writer.add_shard(rows, config=config, split=split, publishable=by_name[source].publishable)
        return writer.finish(
            Manifest(kind="corpus", title="Test", language="kab_Latn", inputs=list(inputs), **fields)
        )


def write_texts(out, texts, **fields):
    return write_dataset(out, [("default", "train", OPEN.name, texts)], **fields)


def write_files(out, kind, files, inputs=(OPEN,), **fields):
    with create_release(out) as writer:
        for name, content in files.items():
            (writer.directory / name).parent.mkdir(exist_ok=True)
            (writer.directory / name).write_text(content)
        return writer.finish(Manifest(kind=kind, card="base", title="Test", inputs=list(inputs), **fields))
