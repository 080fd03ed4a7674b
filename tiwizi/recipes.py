"""Typed recipes: a YAML file or a built-in name, with overrides applied."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    SerializationInfo,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from tiwizi.errors import UsageError, suggest_choice
from tiwizi.textfiles import read_text


def make_location_portable(location: str) -> str:
    """Return `location` as it may be published: without local directories, credentials or a query string."""
    if "://" in location:
        url = urlsplit(location)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    path = Path(location)
    return path.resolve().name if path.is_absolute() or os.path.lexists(path) else location


def _resolve_location(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    location = os.path.expanduser(os.fspath(value))  # noqa: PTH111 (Path would mangle a URL)
    directory = info.context["get_base_directory"](value) if info.context else None
    return str(directory / location) if directory and os.path.lexists(directory / location) else location


def _resolve_language(value: object, info: ValidationInfo) -> object:
    # A directory of Kabyle sources named `kab` is not a profile.
    location = _resolve_location(value, info)
    return location if isinstance(location, str) and Path(location, "profile.yaml").is_file() else value


def _dump_location(location: str, info: SerializationInfo) -> str:
    serialize = (info.context or {}).get("location")
    return str(serialize(location)) if serialize else location


def is_public_dump(info: SerializationInfo) -> bool:
    """Whether a recipe is being written for a manifest."""
    return bool(info.context and info.context.get("public"))


def _dump_language(language: str, info: SerializationInfo) -> str:
    return _dump_location(language, info) if Path(language, "profile.yaml").is_file() else language


Location = Annotated[str, BeforeValidator(_resolve_location), PlainSerializer(_dump_location)]
"""A path, a Hub id (`owner/name`, or `owner/name@revision`) or a URL."""

Language = Annotated[str, BeforeValidator(_resolve_language), PlainSerializer(_dump_language)]
"""A language's code or alias, or the directory of its profile."""


class Recipe(BaseModel):
    """An immutable configuration. The docstring of each field is the help of its flag."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), defer_build=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            known = {*cls.model_fields, *(field.alias for field in cls.model_fields.values() if field.alias)}
            for key in data:
                if key not in known:
                    raise ValueError(f"unknown key '{key}'; {suggest_choice(str(key), known)}")
        return data

    def dump_portable(self) -> dict[str, Any]:
        """Return the recipe as a manifest records it, without local paths or secrets."""
        return self.model_dump(
            mode="json", by_alias=True, context={"location": make_location_portable, "public": True}
        )


_REQUIRED = "a value is required"

MAX_YAML_DEPTH = 64
MAX_ALIAS_EXPANSION = 1_000_000
"""Characters and nodes that aliases may add to a document. Nested aliases expand exponentially."""

_PLAIN_TEXT_PATTERN = re.compile(r"(?i)yes|no|on|off|=|[-+]?0[\d_]+|[-+]?[\d_]+:[\d:._]+|\d{4}-\d\d?-\d.*")
"""YAML 1.1 would read the language `no` as false, `010` as 8 and `1:30` as 90."""


class _StrictLoader(yaml.CSafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and _PLAIN_TEXT_PATTERN.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML would keep the last of two equal keys, and silently drop the first.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_yaml_limits(text: str) -> None:
    """Check the depth and size that the document has with its aliases expanded, without expanding them."""
    anchors: dict[str, tuple[int, int]] = {}
    """The size and depth of each anchored node."""
    open_nodes: list[tuple[str | None, int, int]] = [(None, 0, 0)]
    """The anchor, size so far and depth so far of each collection that has not ended."""
    expansion = 0
    for event in yaml.parse(text, _StrictLoader):
        match event:
            case yaml.CollectionStartEvent():
                open_nodes.append((event.anchor, 1, 1))
                anchor, size, depth = None, 0, 0
            case yaml.CollectionEndEvent():
                anchor, size, depth = open_nodes.pop()
            case yaml.ScalarEvent():
                anchor, size, depth = event.anchor, 1 + len(event.value), 0
            case yaml.AliasEvent():
                if any(event.anchor == node[0] for node in open_nodes):
                    raise _build_yaml_error(f"the alias *{event.anchor} is inside its own anchor", event)
                anchor, (size, depth) = None, anchors.get(event.anchor or "", (0, 0))
                expansion += size
            case _:
                continue
        if anchor:
            anchors[anchor] = size, depth
        parent_anchor, parent_size, parent_depth = open_nodes[-1]
        open_nodes[-1] = parent_anchor, parent_size + size, max(parent_depth, depth + 1)
        if len(open_nodes) - 1 + depth > MAX_YAML_DEPTH:
            raise _build_yaml_error(f"values are nested more than {MAX_YAML_DEPTH} levels deep", event)
        if expansion > MAX_ALIAS_EXPANSION:
            raise _build_yaml_error(f"aliases expand to more than {MAX_ALIAS_EXPANSION:,} characters", event)


def _build_yaml_error(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def parse_yaml(text: str, source_name: str) -> Any:
    """Parse `text`, or raise a `UsageError` that names `source_name` and the line."""
    try:
        _check_yaml_limits(text)
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"{source_name}, line {line}: {error.problem}{_get_syntax_hint(text, line)}"
        ) from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{source_name} contains the control character U+{error.character:04X}") from None


def _get_syntax_hint(text: str, line: int) -> str:
    """Return a hint for a syntax error at `line`, or at the line before, which the parser often misses."""
    context = "\n".join(text.split("\n")[max(line - 2, 0) : line])
    causes = {
        r"(?m)^ *\t": "indent with spaces, not tabs",
        r"(?m)^ *\xa0|:\xa0": "it has a no-break space, as text from a web page does: type a plain one",
        r"```": "leave out the ``` lines",
        r'"[^"\n]*\\': "write a Windows path with / or without the double quotes",
    }
    return next((f"; {cause}" for pattern, cause in causes.items() if re.search(pattern, context)), "")


def read_yaml(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path), str(path))
    if not isinstance(content, dict):
        raise UsageError(f"{path} must contain lines of the form 'key: value'")
    return content


def find_recipe(name: str | Path, builtin: Sequence[Path] = ()) -> Path:
    """Return `name` if it is a file, or else the recipe of that name in the `builtin` directories."""
    if Path(name).is_file():
        return Path(name)
    known = {path.stem: path for directory in builtin for path in directory.glob("*.yaml")}
    if str(name) in known:
        return known[str(name)]
    hint = f", nor a built-in recipe; {suggest_choice(str(name), known)}" if known else ""
    raise UsageError(f"{name}: no such file{hint}")


class RecipeError(UsageError):
    """The value at the dotted path `key` of a recipe is invalid. `key` is empty if no single value is."""

    def __init__(self, message: str, key: str = "", problem: str = "") -> None:
        super().__init__(message)
        self.key, self.problem = key, problem


def validate_recipe[R: BaseModel](
    recipe_type: type[R],
    values: Mapping[str, Any],
    source_name: str,
    directory: Path | None = None,
    value_directories: Sequence[tuple[Any, Path | None]] = (),
) -> R:
    """Return `values` as an instance of `recipe_type`, or raise a `RecipeError` that names `source_name`.

    A relative path is resolved against `directory` if it exists there, and otherwise against the working
    directory. `value_directories` pairs parts of `values` with another directory; a flag's is None.
    """
    origins = [(list(_iterate_leaves(part)), origin) for part, origin in value_directories]

    def get_base_directory(value: Any) -> Path | None:
        return next((origin for leaves, origin in origins if value in leaves), directory)

    try:
        return recipe_type.model_validate(values, context={"get_base_directory": get_base_directory})
    except ValidationError as error:
        message = f"{source_name}: {describe_validation_error(error)}"
        raise RecipeError(message, *_select_problem(error)) from None


def _select_problem(error: ValidationError) -> tuple[str, str]:
    """Return the dotted key and the message of the most relevant problem in `error`."""
    # In a union, the branch with the deepest error is the one that the user meant.
    problem = max(error.errors(), key=lambda entry: (entry["type"] == "value_error", len(entry["loc"])))
    key = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    if problem["type"] == "missing":
        return key, _REQUIRED
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        message += ": put it in quotes"
    return key, message


def describe_validation_error(error: ValidationError) -> str:
    """Return the most relevant problem in `error`, in one line."""
    key, message = _select_problem(error)
    if message == _REQUIRED:
        return f"'{key}' is required"
    return f"{key}: {message}" if key else message


def load_recipe[R: BaseModel](
    recipe_type: type[R],
    name: str | Path | None,
    overrides: Mapping[str, Any] | None = None,
    builtin: Sequence[Path] = (),
) -> R:
    """Load the recipe `name`, a path or a stem in the `builtin` directories, with `overrides` applied.

    An override of None is ignored. If `name` is None, the overrides are the whole recipe.
    """
    overrides = {key: value for key, value in (overrides or {}).items() if value is not None}
    if name is None:
        return validate_recipe(recipe_type, overrides, "options")
    path = find_recipe(name, builtin)
    values = merge_overrides(read_yaml(path), overrides)
    return validate_recipe(recipe_type, values, str(name), path.resolve().parent, [(overrides, None)])


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_leaves(item)
    else:
        yield value


def merge_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Mappings merge recursively; any other value is replaced."""
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_overrides(merged[key], value) if is_nested else value
    return merged


def expand_dotted_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each key such as `splits.test` expanded into nested mappings."""
    expanded: dict[str, Any] = {}
    for key, value in values.items():
        first, *rest = key.split(".")
        for name in reversed(rest):
            value = {name: value}
        expanded = merge_overrides(expanded, {first: value})
    return expanded
