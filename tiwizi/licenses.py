"""What a license allows, and which license a mixture carries. Ids are the Hub's, in lower case."""

import re
from collections.abc import Iterable

from tiwizi.errors import TiwiziError, suggest_choice

UNKNOWN_LICENSE = "unknown"
ALL_RIGHTS_RESERVED = "all-rights-reserved"
LICENSE_HINT = (
    "state it with --license ID (such as cc-by-4.0), or with 'licence:' on the source in the recipe"
)

# Each tier is more restrictive than the one before it.
_PUBLIC_DOMAIN = ("cc0-1.0", "pddl", "unlicense", "public-domain")
_ATTRIBUTION = (
    *("mit", "bsd-2-clause", "bsd-3-clause", "apache-2.0", "cdla-permissive-2.0", "etalab-2.0", "odc-by"),
    *("cc-by-2.0", "cc-by-2.0-fr", "cc-by-2.5", "cc-by-3.0", "cc-by-4.0"),
)
_SHARE_ALIKE = (
    *("mpl-2.0", "lgpl-3.0", "gpl-2.0", "gpl-3.0", "agpl-3.0", "gfdl", "odbl", "cdla-sharing-1.0"),
    *("cc-by-sa-3.0", "cc-by-sa-4.0"),
)
_CUSTOM_TERMS = ("openrail", "gemma", "llama2", "llama3", "llama3.1", "llama3.2", "llama3.3")
_NONCOMMERCIAL = (
    *(
        "cc-by-nc-2.0",
        "cc-by-nc-3.0",
        "cc-by-nc-4.0",
        "cc-by-nc-sa-2.0",
        "cc-by-nc-sa-3.0",
        "cc-by-nc-sa-4.0",
    ),
    "qwen-research",
)
# Normalized or split text is an adaptation, which no-derivatives licenses do not allow sharing.
_UNPUBLISHABLE = (
    "cc-by-nd-4.0",
    "cc-by-nc-nd-3.0",
    "cc-by-nc-nd-4.0",
    "other",
    UNKNOWN_LICENSE,
    ALL_RIGHTS_RESERVED,
)
_TIERS = (_PUBLIC_DOMAIN, _ATTRIBUTION, _SHARE_ALIKE, _CUSTOM_TERMS, _NONCOMMERCIAL, _UNPUBLISHABLE)
_BY_RESTRICTIVENESS = [license_id for tier in _TIERS for license_id in tier]
_ALIASES = {
    "cc0": "cc0-1.0",
    "cc-0": "cc0-1.0",
    "apache-2": "apache-2.0",
    "unclear": UNKNOWN_LICENSE,
    "": UNKNOWN_LICENSE,
}
LICENSE_COLUMNS = ("license", "licence", "licenses", "licences", "rights")
"""Names of the column in which a row states its own license."""
_UNSTATED = (UNKNOWN_LICENSE, "none", "null", "nan", "n/a", "na", "-")
_CREATIVE_COMMONS = re.compile(
    r"(?:cc-?|(?:https?://)?(?:www\.)?creativecommons\.org/licenses/)(by(?:-(?:nc|sa|nd))*)"
    r"(?:[-/]v?(\d\.\d))?(?:[-/]\(?(fr)(?:ance)?\b\)?)?"
    r"(?:/(?:deed|legalcode)?[.\w]*|-international|-unported|-licen[cs]e|-attribution:.*)?"
)
NOT_ON_HUB = frozenset({"public-domain", "cc-by-2.0-fr", "qwen-research", ALL_RIGHTS_RESERVED})


def _normalize_spelling(license_id: str | None) -> str:
    name = re.sub(r"[\s_]+", "-", (license_id or "").strip().lower())
    return _ALIASES.get(name, name)


def parse_license(license_id: str | None) -> str:
    """Normalize a `license_id` that the user typed, such as `CC BY-SA 4.0`. An unknown one is an error."""
    name = _normalize_spelling(license_id)
    if name not in _BY_RESTRICTIVENESS:
        raise TiwiziError(f"unknown license '{license_id}'; {suggest_choice(name, _BY_RESTRICTIVENESS)}")
    return name


def normalize_license(license_id: str | None) -> str:
    """Normalize a `license_id` from a card or a row. An unrecognized one is `unknown`."""
    name = _normalize_spelling(license_id)
    return name if name in _BY_RESTRICTIVENESS else UNKNOWN_LICENSE


def may_publish(license_id: str) -> bool:
    """Return whether `license_id` allows redistributing adapted text."""
    return normalize_license(license_id) not in _UNPUBLISHABLE


def is_noncommercial(license_id: str) -> bool:
    return license_id in _NONCOMMERCIAL or "-nc-" in license_id


def rank_openness(license_id: str) -> int:
    """Return the tier of `license_id`; higher is more permissive."""
    name = normalize_license(license_id)
    return next(rank for rank, tier in enumerate(reversed(_TIERS)) if name in tier)


def combine_licenses(license_ids: Iterable[str]) -> str:
    """Return the most restrictive of `license_ids`, which a model trained on all of them carries."""
    names = {normalize_license(license_id) for license_id in license_ids}
    strictest = max(names, key=_BY_RESTRICTIVENESS.index, default=UNKNOWN_LICENSE)
    if strictest.startswith("cc-by-nc") and may_publish(strictest) and names & set(_SHARE_ALIKE):
        return "cc-by-nc-sa-4.0"
    return strictest


def restate_license(stated: str, source_licenses: Iterable[str]) -> str:
    """Return the license `stated` by the user, unless `source_licenses` are more restrictive."""
    binding = [
        name for name in source_licenses if may_publish(name) or "-nd-" in name or name == ALL_RIGHTS_RESERVED
    ]
    return (
        combine_licenses(binding)
        if binding and rank_openness(combine_licenses(binding)) < rank_openness(stated)
        else stated
    )


def parse_license_cell(cell: str | None) -> str | None:
    """Return the license id that a row's `cell` states, or None if it states none.

    Terms that cannot be identified, such as "Proprietary", are `other`, which is never published.
    """
    name = _normalize_spelling(cell)
    if name in _UNSTATED:
        return None
    if match := _CREATIVE_COMMONS.fullmatch(name):
        name = f"cc-{match[1]}-{match[2] or '4.0'}"
        if match[3] and f"{name}-fr" in _BY_RESTRICTIVENESS:
            name += "-fr"
    elif re.fullmatch(r"cc0-1\.0-universal|\S*creativecommons\.org/publicdomain/zero/1\.0/?", name):
        name = "cc0-1.0"
    name = name.removesuffix("-license")
    return name if name in _BY_RESTRICTIVENESS else "other"


def resolve_row_license(declared: str | None, cell: str | None) -> str:
    """Return the stricter of `declared`, the id that the user or the source gives, and a row's own `cell`.

    Between licenses of one tier the row keeps its own. With `declared=None` the cell alone decides, whereas
    `declared="unknown"` is stricter than any open license.
    """
    row_license = parse_license_cell(cell)
    if row_license is None or declared is None:
        return row_license or declared or UNKNOWN_LICENSE
    drops_share_alike = "-nc-sa-" in declared and "-sa-" not in row_license
    if not may_publish(row_license) or (
        rank_openness(row_license) == rank_openness(declared) and not drops_share_alike
    ):
        return row_license
    return combine_licenses([declared, row_license])
