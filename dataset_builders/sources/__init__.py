"""Sources of text: files, directories, archives, URLs and Hub datasets, each with its license and privacy."""

from tiwizi.dataset_builders.sources.fetching import FetchedSource, fetch_source
from tiwizi.dataset_builders.sources.recipe import Source

__all__ = ["FetchedSource", "Source", "fetch_source"]
