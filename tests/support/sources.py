"""Writing small sources, and reading them as `tiwizi build` does."""

import io
import tarfile
from xml.sax.saxutils import escape

import polars as pl

from tiwizi.dataset_builders.readers import ROW_SCHEMA
from tiwizi.dataset_builders.sources import Source, fetch_source
from tiwizi.profiles import load_profile


def write_source_files(directory, files):
    """Write `files`, text or bytes by name. Return `directory`, or the file if there is only one."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / next(iter(files)) if len(files) == 1 else directory


def fetch_location(location, lang="kab", **keys):
    return fetch_source(Source(location=str(location), **keys), load_profile(lang))


def read_source_rows(location, **keys):
    return pl.concat([ROW_SCHEMA.to_frame(), *fetch_location(location, **keys).batches()])


def read_source_texts(location, **keys):
    return read_source_rows(location, **keys).filter(pl.col("problem").is_null())["text"].to_list()


def build_parquet(rows):
    buffer = io.BytesIO()
    pl.DataFrame(rows).write_parquet(buffer)
    return buffer.getvalue()


def build_tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def build_wiki_dump(pages, host="kab.wikipedia.org"):
    """`pages` is wikitext by title."""
    body = "".join(
        f"<page><title>{escape(title)}</title><ns>{14 if title.startswith('Taggayt:') else 0}</ns>"
        f"<revision><id>{100 + index}</id><text>{escape(text)}</text></revision></page>"
        for index, (title, text) in enumerate(pages.items())
    )
    return (
        '<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/"><siteinfo>'
        f'<base>https://{host}/wiki/Asebter_agejdan</base><namespaces><namespace key="0"/>'
        '<namespace key="6">Tugna</namespace><namespace key="14">Taggayt</namespace>'
        f"</namespaces></siteinfo>{body}</mediawiki>"
    )
