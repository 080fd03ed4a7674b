"""The filter pipeline of `synth` and `curate`: heuristic checks, deduplication, then an LLM judge."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import polars as pl
from pydantic import BaseModel, BeforeValidator, Field, StrictBool

from tiwizi.dataset_builders.synthetic.decontamination import ContainmentIndex
from tiwizi.dataset_builders.synthetic.deduplication import (
    Deduplicator,
    DuplicateRule,
    RowPair,
    split_folded_words,
)
from tiwizi.dataset_builders.synthetic.earlier_release import EarlierRelease
from tiwizi.dataset_builders.synthetic.encoder import Encoder
from tiwizi.dataset_builders.synthetic.heuristic_filters import HeuristicFilters
from tiwizi.dataset_builders.synthetic.loading import (
    load_references,
    parse_record,
    read_candidates,
    restore_metadata,
)
from tiwizi.dataset_builders.synthetic.prompts import BUILTIN_PROMPTS_PATH, Prompts, load_prompts
from tiwizi.dataset_builders.synthetic.recipes import FilterRecipe
from tiwizi.dataset_builders.synthetic.rows import Row, redact_rows, select_kept
from tiwizi.decisions import apply_decisions, is_overridable, read_decisions
from tiwizi.errors import TiwiziError
from tiwizi.llm import Client, Model, Reply, Request, quote_as_json
from tiwizi.llm.messages import Steps
from tiwizi.manifest import Input
from tiwizi.profiles import load_profile
from tiwizi.recipes import read_yaml
from tiwizi.utils.files import get_work_directory
from tiwizi.utils.logging import logger

MIN_REFERENCE_LANGUAGE_FRACTION = 0.01
"""Language identification accepts up to 0.15% of a set in another language."""
JUDGE_MAX_TOKENS = 256
MAX_REASON_CHARACTERS = 600
# Pydantic would coerce `true` to 1.
Score = Annotated[int, Field(ge=1, le=5), BeforeValidator(lambda score: None if score is True else score)]


# Response schemas. Names, fields and docstrings are sent to the model; field names are in cache keys.
class Assessment(BaseModel):
    reason: str
    correctness: Score
    relevance: Score
    fluency: Score
    completeness: Score


class Scores(BaseModel):
    fluency: Score
    relevance: Score
    completeness: Score


class Preference(BaseModel):
    reason: str
    preferred: Literal["first", "second", "tie"]


class Verdict(BaseModel):
    duplicate: StrictBool


class ReferenceSet(NamedTuple):
    """A dataset of `against`."""

    source: Input
    prompt_count: int


@contextmanager
def open_client(recipe: FilterRecipe, out: Path, *, cache_only: bool = False) -> Iterator[Client]:
    """Yield a client for the models of `recipe`, with its response cache in `<out>.work`."""
    work_directory = get_work_directory(out)
    try:
        with Client(
            work_directory,
            recipe.called_models,
            concurrency=recipe.concurrency,
            budget=recipe.budget,
            timeout=recipe.timeout,
            cache_only=cache_only,
        ) as client:
            yield client
    finally:
        with suppress(OSError):  # Succeeds only if it is empty, as after a dry run.
            work_directory.rmdir()


def _build_payload(row: Row, **fields: object) -> dict[str, object]:
    return ({"passage": row.passage} if row.passage else {}) | fields


def _compute_content_key(row: Row) -> str:
    """Return a key that is equal for versions of a row that differ in normalization."""
    return "".join(split_folded_words(" ".join(message["content"] for message in row.messages)))


class Judge:
    """Has `model` score rows and classify borderline duplicates. `out` may be a release that it scored."""

    def __init__(self, model: Model, prompts: Prompts, client: Client, out: Path | None = None) -> None:
        self._model, self._prompts, self._client = model, prompts, client
        # A user's prompt may ask for the three scores alone.
        self._schema = Assessment if "correctness" in prompts.judge else Scores
        self._reuses_scores = prompts.judge == read_yaml(BUILTIN_PROMPTS_PATH)["judge"]
        self._previous_scores = self._read_previous_scores(out) if out and self._reuses_scores else {}

    def _read_previous_scores(self, out: Path) -> dict[str, dict[str, int]]:
        """Return the scores without `correctness` in `out`. A changed normalizer changes their cache keys."""
        rows = []
        for record in read_candidates(out):
            if record.get("judge") == self._model.label and not record.get("correctness"):
                rows.append(row := parse_record(record))
                restore_metadata(row, record)
        redact_rows(rows)
        return {_compute_content_key(row): row.scores for row in rows if row.scores}

    def build_request(self, row: Row) -> Request:
        template = self._prompts.judge + (f"\n{self._prompts.judge_passage}" if row.passage else "")
        return self._build_request(template, _build_payload(row, example=row.messages), self._schema)

    def submit(self, row: Row) -> Future[Reply] | None:
        """Request the scores of `row`, or set them and return None if this judge has already given them."""
        if row.judge == self._model.label:
            return None
        request = self.build_request(row)
        if self._reuses_scores and not row.passage and not self._client.get_cached_reply(request):
            previous = self._build_request(self._prompts.previous_judge, {"example": row.messages}, Scores)
            cached = (reply := self._client.get_cached_reply(previous)) and reply.parse_response(Scores)
            scores = cached.model_dump() if cached else self._previous_scores.get(_compute_content_key(row))
            if scores:
                row.judge, row.scores, row.judge_reason = self._model.label, scores, None
                return None
        return self._client.submit(request)

    def apply_scores(self, row: Row, reply: Reply) -> None:
        """Set the scores of `row` from `reply`, or reject it if they are invalid."""
        if (assessment := reply.parse_response(self._schema)) is None:
            row.reject("unjudged", status=reply.status, reply=reply.text)
            return
        fields = assessment.model_dump()
        row.judge_reason = fields.pop("reason", "")[:MAX_REASON_CHARACTERS] or None
        row.judge, row.scores = self._model.label, fields

    def select_pair(self, candidates: list[Row]) -> Steps[Row]:
        """Return a pair of the best and the worst of `candidates`, which differ in their last answer.

        The two are compared in both orders, since judges favor a position. The verdicts must agree.
        """
        replies = yield list(map(self.build_request, candidates))
        for candidate, reply in zip(candidates, replies, strict=True):
            self.apply_scores(candidate, reply)
        ranked = sorted(
            select_kept(candidates), key=lambda row: (-min(row.scores.values()), -(row.score or 0))
        )
        if len(ranked) < 2:
            return next(row for row in candidates if row.rejection)
        orders = [(ranked[0], ranked[-1]), (ranked[-1], ranked[0])]
        replies = yield [self._build_comparison(*order) for order in orders]
        verdicts = [
            verdict.preferred if (verdict := reply.parse_response(Preference)) else None for reply in replies
        ]
        chosen, rejected = orders[verdicts[0] == "second"]
        chosen.rejected_answer = rejected.turns[-1][1]
        chosen.labels["rejected_model"] = rejected.labels.get("answer_model", rejected.labels["generator"])
        return (
            chosen
            if set(verdicts) == {"first", "second"}
            else chosen.reject("no preference", verdicts=verdicts)
        )

    def _build_comparison(self, first: Row, second: Row) -> Request:
        payload = _build_payload(
            first, conversation=first.messages[:-1], first=first.turns[-1][1], second=second.turns[-1][1]
        )
        return self._build_request(self._prompts.preference_judge, payload, Preference)

    def classify_duplicates(self, pairs: Sequence[RowPair]) -> list[bool | None]:
        """Return whether each of `pairs` is a duplicate, or None where the judge gave no valid verdict."""
        payloads = [{"first": first.prompt, "second": second.prompt} for first, second in pairs]
        futures = [
            self._client.submit(self._build_request(self._prompts.pair_judge, payload, Verdict))
            for payload in payloads
        ]
        verdicts = [future.result().parse_response(Verdict) for future in futures]
        return [verdict.duplicate if verdict else None for verdict in verdicts]

    def _build_request(self, template: str, payload: object, schema: type[BaseModel]) -> Request:
        # Rows appear only as JSON, in their own message. High priority spends the budget on finished rows.
        system, user = self._prompts.render(template), quote_as_json(payload)
        return Request(
            self._model,
            system,
            user,
            schema,
            temperature=0.0,
            max_schema_retries=1,
            high_priority=True,
            initial_max_tokens=JUDGE_MAX_TOKENS,
        )


class Filters:
    """The filters that `recipe` configures for the release `out`. `client` sends the judge's requests.

    `excluded` are rows that must not recur, like those of `recipe.against`.
    """

    def __init__(self, recipe: FilterRecipe, client: Client, out: Path, excluded: Sequence[Row] = ()) -> None:
        self._recipe, self.decisions, self.profile = recipe, read_decisions(out), load_profile(recipe.lang)
        prompts, model = load_prompts(self.profile, recipe.prompts), recipe.served_judge
        self.judge = Judge(model, prompts, client, out) if model else None
        self.similarity = DuplicateRule(recipe, prompts, self.profile.code)
        self._heuristic_filters = HeuristicFilters(recipe, self.profile, prompts)
        self._earlier_release = EarlierRelease(recipe, self.profile, out)
        self._references = list(excluded)
        self.reference_sets = [self._add_reference_set(location) for location in recipe.against]
        self._containment_index = ContainmentIndex(self._references)
        self.deduplicator = self._create_deduplicator() if "duplicate" in recipe.checks else None

    def _add_reference_set(self, location: str) -> ReferenceSet:
        references, source = load_references(location)
        for row in references:
            self._heuristic_filters.normalize(row)
        prompts = [row.prompt for row in references]
        in_language_count = self._heuristic_filters.language_check.count_in_language(prompts)
        if in_language_count < MIN_REFERENCE_LANGUAGE_FRACTION * len(prompts):
            raise TiwiziError(
                f"--against {location}: {in_language_count:,} of its {len(prompts):,} prompts are in "
                f"{self.profile.name}; give a set in that language"
            )
        self._references += references
        return ReferenceSet(source, len(references))

    def _create_deduplicator(self) -> Deduplicator:
        if self.similarity.is_unsupported_language and not self.similarity.is_cosine_only:
            logger.info(
                f"The encoder does not support {self.profile.name}: only near-exact duplicates are removed."
            )
        judge = self.judge.classify_duplicates if self.judge else None
        deduplicator = Deduplicator(Encoder(self._recipe.encoder), self.similarity, judge)
        deduplicator.add_references(self._references)
        return deduplicator

    def apply(self, rows: list[Row]) -> None:
        """Normalize `rows`, and reject those that fail a check or are duplicates. Scoring is separate."""
        self.check(rows)
        self.deduplicate(rows)

    def check(self, rows: list[Row]) -> None:
        """Apply the filters that do not compare `rows` with each other."""
        self._earlier_release.restore(rows)
        self._heuristic_filters.apply([row for row in rows if not row.is_pinned])
        if self.decisions:
            self._apply_decisions(rows)
        self._containment_index.apply(rows)

    def deduplicate(self, rows: list[Row]) -> None:
        if self.deduplicator:
            self.deduplicator.apply(rows)

    def request_scores(self, row: Row) -> Future[Reply] | None:
        """Send `row` to the judge, if there is one and `row` is kept and needs its scores."""
        return self.judge.submit(row) if self.judge and not row.rejection else None

    def apply_scores(self, row: Row, reply: Future[Reply] | None) -> None:
        """Wait for `reply`, the result of `request_scores`, and reject `row` if its scores are too low."""
        if self.judge and reply:
            self.judge.apply_scores(row, reply.result())
        if row.score and not row.rejection:
            floor = 1 if row.scores == row.exempt_scores else self._recipe.min_each_score
            if row.score < self._recipe.min_score or min(row.scores.values()) < floor:
                row.reject("low score")

    def _apply_decisions(self, rows: list[Row]) -> None:
        """Drop, edit and approve the normalized `rows` as the reviewer decided."""
        # A release does not say why a generated row is withheld, so private decisions apply to all such rows.
        identities = [(row.id, row.source, row.source, not row.publishable) for row in rows]
        schema = {"id": pl.String, "source": pl.String, "document": pl.String, "private": pl.Boolean}
        effects = apply_decisions(self.decisions, pl.DataFrame(identities, schema, orient="row"))
        for row, effect in zip(rows, effects.iter_rows(named=True), strict=True):
            # A failed call leaves a row without text, which no decision can keep.
            row.is_approved = effect["is_approved"] and bool(row.output)
            row.decision_keys = effect["decision_keys"]
            if effect["is_dropped"]:
                row.reject("dropped in review")
            elif row.is_approved and is_overridable(row.rejection or ""):
                row.rejection, row.evidence = None, {}
            if len(effect["edited"] or ()) == len(row.messages):
                row.replace_messages(effect["edited"])
                self._heuristic_filters.normalize(row)
                redact_rows([row])
