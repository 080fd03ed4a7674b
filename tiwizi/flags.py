"""Generates command-line flags, with their defaults and help, from the fields of a pydantic model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tiwizi.recipes import (
    parse_yaml,
)

MAX_LISTED_KEYS = 10


@dataclass(frozen=True)
class Flag:
    """The flag for the field at the dotted path `key`. Its values are of `types` or in `choices`."""

    key: str
    description: str = ""
    default: Any = None
    types: tuple[type, ...] = (str,)
    choices: tuple[str, ...] = ()
    is_list: bool = False
    is_required: bool = False
    is_hidden: bool = False
    accepts_yaml: bool = False
    """Whether `null`, a `[list]` and a `{mapping}` are parsed as YAML regardless of `types`."""

    @property
    def name(self) -> str:
        return self.key.replace("_", "-")

    @property
    def model_types(self) -> list[type[BaseModel]]:
        return [value_type for value_type in self.types if issubclass(value_type, BaseModel)]

    @property
    def metavar(self) -> str:
        if bool in self.types:
            return "BOOL"
        if dict in self.types:
            return "MAPPING"
        return (
            "N"
            if int in self.types
            else "X"
            if float in self.types
            else self.name.split(".")[-1].split("-")[-1].upper()
        )

    def format_help(self, aliases: Sequence[str]) -> str:
        notes = ["required"] * self.is_required
        if self.choices:
            choices = ["true", "false"] * (bool in self.types) + list(self.choices)
            notes.append(f"{'any' if self.is_list else 'one'} of: {', '.join(choices)}")
        if self.model_types:
            keys = [key for model_type in self.model_types for key in model_type.model_fields]
            notes.append("accepts a {mapping}" + f" of {', '.join(keys)}" * (len(keys) <= MAX_LISTED_KEYS))
        if self.default is not False and self.default not in (None, "", [], {}):
            values = self.default if isinstance(self.default, list) else [self.default]
            notes.append(f"default: {' '.join('true' if value is True else str(value) for value in values)}")
        notes += [f"also --{alias}" for alias in aliases]
        return self.description + (f" ({'; '.join(notes)})" if notes else "")

    def convert_values(self, texts: list[str]) -> Any:
        """Return the value of one occurrence of the flag, before validation."""
        accepts_mapping = dict in self.types or self.model_types
        values: list[Any] = []
        for text in texts:
            if text == "null" and (self.accepts_yaml or NoneType in self.types):
                return None
            if text.startswith(("{", "[") if self.accepts_yaml else ("{",) if accepts_mapping else ()):
                value = parse_yaml(text, "not valid YAML")
                values += value if self.is_list and isinstance(value, list) else [value]
            else:
                # A path or a name may contain a comma, but a choice does not.
                values += re.split(r"[, ]+", text) if self.is_list and self.choices else [text]
        return values if self.is_list else values[0]


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yield the types and literal values in `annotation`; for a list, `list` and then those of its items."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _flatten_annotation(annotation.__value__)
    elif origin is Annotated:
        yield from _flatten_annotation(arguments[0])
    elif origin is Literal:
        yield from map(str, arguments)
    elif origin in (Union, UnionType, list, tuple):
        yield from [list] if origin in (list, tuple) else []
        for argument in arguments:
            yield from _flatten_annotation(argument)
    else:
        yield origin or annotation


def _create_flag(key: str, field: FieldInfo) -> Flag:
    members = list(_flatten_annotation(field.annotation))
    return Flag(
        key,
        description=" ".join((field.description or "").split()),
        default=None if field.is_required() else field.get_default(call_default_factory=True),
        types=tuple(member for member in members if isinstance(member, type)),
        choices=tuple(member for member in members if isinstance(member, str)),
        is_list=list in members,
        is_required=field.is_required(),
    )


def generate_flags(model_type: type[BaseModel], prefix: str = "") -> Iterator[Flag]:
    """Yield a flag for each field of `model_type`, and one with a dotted name for each field of a section."""
    for name, field in model_type.model_fields.items():
        flag = _create_flag(prefix + (field.alias or name), field)
        if isinstance(flag.default, BaseModel) or (prefix and flag.model_types):
            yield replace(flag, default=None, is_hidden=True)
            yield from generate_flags(flag.model_types[0], f"{flag.key}.")
        else:
            yield replace(flag, is_required=flag.is_required and not prefix)
