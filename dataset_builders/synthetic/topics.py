"""The topic tree: a YAML file of domains, each with a list of subtopics. A model can extend it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, RootModel, model_validator

from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import TopicsRecipe
from tiwizi.errors import TiwiziError
from tiwizi.llm import Client, Reply, Request, quote_as_json
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Profile, load_profile
from tiwizi.recipes import Recipe, read_yaml, validate_recipe
from tiwizi.textfiles import read_text
from tiwizi.utils.files import get_work_directory, write_atomically
from tiwizi.utils.logging import logger

TopicTree = dict[str, list[str]]


class Domain(Recipe):
    """A domain of the tree. A plain list is read as its `subtopics`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    subtopics: list[str] = Field(min_length=1)
    askers: list[str] = []
    """The people who would ask about it."""
    tasks: list[str] = []
    """The specialized tasks that fit it, such as `code`."""

    @model_validator(mode="wrap")
    @classmethod
    def _parse_list(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        return handler(value if isinstance(value, dict) else {"subtopics": value})


class _TreeFile(RootModel[dict[str, Domain]]):
    model_config = ConfigDict(coerce_numbers_to_str=True)


# Response schemas. Their field names are in cache keys.
class Names(BaseModel):
    names: list[str]


class Audience(BaseModel):
    askers: list[str]
    tasks: list[str]


def find_builtin_tree(profile: Profile) -> Path:
    return next(profile.directory.glob("topics.yaml"), Path(__file__).with_name("general_topics.yaml"))


def read_domains(path: Path) -> dict[str, Domain]:
    tree = validate_recipe(_TreeFile, read_yaml(path), str(path)).root
    if not tree:
        raise TiwiziError(f"{path} contains no domain")
    return tree


def read_tree(path: Path) -> TopicTree:
    return {name: domain.subtopics for name, domain in read_domains(path).items()}


def grow_topics(recipe: TopicsRecipe, path: str | Path) -> TopicTree:
    """Append model-generated domains to a topic tree, or copy the built-in tree if `recipe` has no model.

    Args:
        recipe: The language, the model and the domains to add.
        path: The YAML file. Its existing domains and comments are kept.
    """
    path = Path(path)
    profile = load_profile(recipe.lang)
    if (recipe.model is None) == bool(recipe.domains or recipe.new_domains):
        raise TiwiziError(
            "to extend a topic tree, give --model together with --domain NAME or --new-domains N"
        )
    if recipe.model is None and path.exists():
        raise TiwiziError(f"{path} already exists and is unchanged: give another --out")
    existing = read_tree(path) if path.exists() else {}
    added_text = (
        _generate_domains(recipe, profile, existing, path)
        if recipe.model
        else find_builtin_tree(profile).read_text("utf-8")
    )
    existing_text = read_text(path).rstrip("\n") + "\n" if existing else ""
    try:
        yaml.safe_load(existing_text + added_text)
    except yaml.YAMLError:
        # Flow-style or indented YAML cannot be appended to.
        existing_text = yaml.safe_dump(read_yaml(path), allow_unicode=True, sort_keys=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(existing_text + added_text, encoding="utf-8")
        return read_tree(temporary_path)


def _generate_domains(recipe: TopicsRecipe, profile: Profile, existing: TopicTree, path: Path) -> str:
    assert recipe.model
    model = recipe.apply_defaults(recipe.model)
    prompts, normalize = load_prompts(profile), Normalizer(profile)
    tasks = {name: prompts.render(task.brief) for name, task in prompts.tasks.items() if task.specialized}

    def build_request(template: str, schema: type[BaseModel] = Names, **values: object) -> Request:
        user = prompts.render(template, **values)
        return Request(model, user=user, shape=schema, temperature=0.7, max_schema_retries=2)

    def clean_names(names: Iterable[str]) -> list[str]:
        return list(filter(None, dict.fromkeys(normalize(" ".join(name.split())) for name in names)))

    def parse_names(reply: Reply, excluded: Iterable[str] = ()) -> list[str]:
        parsed = reply.parse_response(Names)
        return [name for name in clean_names(parsed.names if parsed else []) if name not in excluded]

    domains = [name for name in dict.fromkeys(recipe.domains) if name not in existing]
    with Client(
        get_work_directory(path),
        [model],
        concurrency=recipe.concurrency,
        budget=recipe.budget,
        timeout=recipe.timeout,
    ) as client:
        if recipe.new_domains:
            used_names = [*existing, *domains]
            request = build_request(
                prompts.domains, count=recipe.new_domains, known=quote_as_json(used_names)
            )
            domains += parse_names(client.complete([request])[0], used_names)[: recipe.new_domains]
        requests = [
            build_request(prompts.subtopics, count=recipe.subtopics, domain=quote_as_json(name))
            for name in domains
        ]
        generated: dict[str, dict[str, list[str]]] = {}
        for domain, reply in zip(domains, client.complete(requests, description="subtopics"), strict=True):
            if subtopics := parse_names(reply)[: recipe.subtopics]:
                generated[domain] = {"subtopics": subtopics}
            else:
                logger.info(f"{model.name} gave no subtopics for {domain}.")
        requests = [
            build_request(
                prompts.audience,
                Audience,
                domain=quote_as_json(domain),
                subtopics=quote_as_json(fields["subtopics"]),
                tasks=quote_as_json(tasks),
            )
            for domain, fields in generated.items()
        ]
        replies = client.complete(requests, description="personas")
    for domain, reply in zip(generated, replies, strict=True):
        if audience := reply.parse_response(Audience):
            proposed = {name.strip().lower() for name in audience.tasks}
            generated[domain]["askers"] = clean_names(audience.askers)
            generated[domain]["tasks"] = [name for name in tasks if name in proposed]
        else:
            logger.info(f"{model.name} gave no 'askers' and 'tasks' for {domain}: add them to {path}.")
    if not generated:
        raise TiwiziError(
            f"no domain was added: {path} has them already, or {model.name} gave no usable list"
        )
    return "# Model-written.\n" + yaml.safe_dump(generated, allow_unicode=True, sort_keys=False)
