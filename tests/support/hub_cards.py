"""The rules by which the Hub validates a card's front matter, for the Hub double."""

import re

import yaml

HUB_ID = r"(?:[\w-]+/)?[\w.-]+"
LICENSE_IDS = (
    r"apache-2\.0|mit|bsd-[23]-clause|cc|cc0-1\.0|cc-by-(2\.0|2\.5|3\.0|4\.0)|cc-by-sa-[34]\.0|cc-by-nd-4\.0"
    r"|cc-by-nc(-sa)?-[234]\.0|cc-by-nc-nd-[34]\.0|cdla-(sharing-1|permissive-[12])\.0|etalab-2\.0|odc-by|odbl"
    r"|pddl|unlicense|mpl-2\.0|[al]?gpl-3\.0|gpl-2\.0|gfdl|openrail|gemma|llama(2|3|3\.[123])|unknown|other"
)
MODEL_PATTERNS = {
    "datasets": HUB_ID,
    "base_model": HUB_ID,
    "base_model_relation": "adapter|merge|quantized|finetune",
    "pipeline_tag": "[a-z-]+",
}
DATASET_PATTERNS = {"task_categories": "[a-z0-9-]+", "pretty_name": ".+"}
SPACE_PATTERNS = {"sdk": "gradio|docker|static", "models": HUB_ID, "short_description": ".{0,60}"}
COMMON_PATTERNS = {
    "license": LICENSE_IDS,
    "license_name": "[a-z0-9.-]+",
    "language": "[a-z]{2,3}|code|multilingual",
    "tags": ".+",
}


def parse_front_matter(card):
    return (yaml.safe_load(card.split("\n---\n")[0]) or {}) if card.startswith("---\n") else {}


def find_card_errors(card, repo_type):
    """Return one message for each rule that the front matter of `card` violates."""
    try:
        metadata = parse_front_matter(card)
    except yaml.YAMLError:
        return ["Invalid YAML in README.md"]
    patterns = {"model": MODEL_PATTERNS, "dataset": DATASET_PATTERNS, "space": SPACE_PATTERNS}[repo_type]
    fields = [
        (key, value, pattern)
        for key, pattern in (COMMON_PATTERNS | patterns).items()
        if key in metadata
        for value in (metadata[key] if isinstance(metadata[key], list) else [metadata[key]])
    ]
    fields += _list_config_fields(metadata.get("configs", []))
    fields += _list_model_index_fields(metadata.get("model-index", []))
    return [
        f'"{key}" with value "{value}" fails to match the required pattern: /^{pattern}$/'
        for key, value, pattern in fields
        if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII))
    ]


def _list_config_fields(configs):
    for index, config in enumerate(configs):
        yield f"configs[{index}].config_name", config.get("config_name"), r"[^<>:/\\|?*]+"
        if isinstance(config.get("data_files"), list):
            for entry in config["data_files"]:
                if isinstance(entry, dict):
                    yield f"configs[{index}].data_files.split", entry.get("split"), r"\w+(\.\w+)*"


def _list_model_index_fields(models):
    for model in models:
        yield "model-index[0].name", model.get("name"), ".+"
        for index, result in enumerate(model["results"]):
            prefix, dataset = f"model-index[0].results[{index}]", result.get("dataset", {})
            yield f"{prefix}.task.type", result.get("task", {}).get("type"), ".+"
            yield f"{prefix}.dataset.name", dataset.get("name"), ".+"
            yield f"{prefix}.dataset.type", dataset.get("type"), HUB_ID
            for key in dataset.keys() & {"config", "split", "revision"}:
                yield f"{prefix}.dataset.{key}", dataset[key], ".+"
            for metric in result.get("metrics") or [{}]:
                yield f"{prefix}.metrics.type", metric.get("type"), ".+"
                yield f"{prefix}.metrics.value", repr(metric.get("value")), r"-?\d[\d.e+-]*|'.+'"
