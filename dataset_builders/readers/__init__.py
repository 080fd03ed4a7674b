"""Reads files of any supported format as batches of rows. An unreadable row is kept, with its `problem`."""

from tiwizi.dataset_builders.readers.format_detection import find_lost_letters
from tiwizi.dataset_builders.readers.formats import read_parts
from tiwizi.dataset_builders.readers.parts import ROW_SCHEMA, Part, ReadOptions

__all__ = ["ROW_SCHEMA", "Part", "ReadOptions", "find_lost_letters", "read_parts"]
