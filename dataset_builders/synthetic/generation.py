"""The generation loop: filters the cached replies, then generates the shortfall.

Replies arrive in any order but are filtered in the order in which they were requested. A rerun replays that
order from the history, so it makes the same decisions and finds every call that it needs in the cache.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from heapq import heappop, heappush
from itertools import batched, chain, count
from pathlib import Path

from tiwizi.dataset_builders.synthetic.export import count_rejections, format_counts
from tiwizi.dataset_builders.synthetic.filters import Filters
from tiwizi.dataset_builders.synthetic.heuristic_filters import get_word_ngrams
from tiwizi.dataset_builders.synthetic.history import Attempt, load_history, save_attempt
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import SynthRecipe
from tiwizi.dataset_builders.synthetic.row_generation import RowGenerator
from tiwizi.dataset_builders.synthetic.rows import Row, redact_rows, select_kept
from tiwizi.dataset_builders.synthetic.sampling_plan import ATTEMPTS_PER_CELL, RequestBuilder
from tiwizi.llm import Client, Reply
from tiwizi.utils.files import hash_text
from tiwizi.utils.logging import track_progress

MAX_FILTER_BATCH = 128
INITIAL_WINDOW, MAX_WINDOW_GROWTH = 16, 2000
TRIAL_BATCH_SIZE = 200
MIN_YIELD_SAMPLE, MAX_YIELD_SAMPLE = 40, 200
COPIED_NGRAM_LENGTH = 7
_FINAL_OUTCOMES = (None, "in another set", "dropped in review")
"""Another answer to the same question would not change these."""
type PendingRow = tuple[Attempt, Future[Row | None]]
type Strata = tuple[tuple[str, str], ...]


def _get_strata(labels: dict[str, str]) -> Strata:
    return tuple((name, labels.get(name, "")) for name in ("domain", "task"))


class GenerationLoop:
    """Produces the `recipe.rows` rows of the release at `out`, from the cache of `client` where it can."""

    def __init__(
        self, recipe: SynthRecipe, builder: RequestBuilder, filters: Filters, client: Client, out: Path
    ) -> None:
        self._recipe, self._builder, self._filters, self._client = recipe, builder, filters, client
        self._out, self._row_generator = out, RowGenerator(builder, filters.judge)
        self._uses_batch_api = any(model.batch for model in recipe.called_models)
        self._prompt_ngrams = self._collect_prompt_ngrams()
        self._candidates: list[Row] = []
        self._kept: list[Attempt] = []
        self._unplanned_keys: set[str] = set()
        self._yield_sample: deque[Row] = deque(maxlen=MAX_YIELD_SAMPLE)
        self._is_trial = True

    @property
    def shortfall(self) -> int:
        return self._recipe.rows - len(self._kept)

    @property
    def unplanned_row_count(self) -> int:
        """The number of kept rows that were generated under other settings."""
        return sum(attempt.key in self._unplanned_keys for attempt in self._kept)

    def run(self) -> list[Row]:
        """Return every candidate row, kept or rejected, in the order of filtering."""
        self._client.collect_outstanding_jobs(include_unindexed=True)
        history = deque(load_history(self._builder, self._client, self._out))
        with track_progress(
            self._candidates, description="kept", total=self._recipe.rows, unit="row"
        ) as self._bar:
            self._bar.miniters = 0
            # A pass takes no more than the shortfall, so that no surplus row is sent to the judge.
            while history and self.shortfall:
                pass_size = min(self.shortfall, len(history))
                self._run_pass(self._replay(*history.popleft()) for _ in range(pass_size))
            if self.shortfall and self._client.can_send:
                self._is_trial = not self._yield_sample
                self._generate_shortfall()
        return self._candidates

    def _replay(self, attempt: Attempt, reply: Reply) -> PendingRow:
        if not attempt.is_in_plan(self._builder):
            self._unplanned_keys.add(attempt.key)
        return attempt, self._client.run_steps(self._row_generator.generate(attempt, reply))

    def _generate_shortfall(self) -> None:
        attempt_indexes = {row_index: count() for row_index in self._choose_row_indexes()}
        while attempt_indexes and self._client.can_send:
            kept_count = len(self._kept)
            self._run_pass(self._submit(*entry) for entry in attempt_indexes.items() if self._client.can_send)
            for attempt in self._kept[kept_count:]:
                assert attempt.row_index is not None
                del attempt_indexes[attempt.row_index]

    def _choose_row_indexes(self) -> list[int]:
        """Return `shortfall` unfilled rows of the plan, for the domains and tasks with the least coverage."""
        filled = {attempt.row_index for attempt in self._kept if attempt.key not in self._unplanned_keys}
        unfilled = [index for index in range(self._recipe.rows) if index not in filled]
        if len(unfilled) == self.shortfall:
            return unfilled
        labels = [self._builder.plan.get_slot(index).labels for index in range(self._recipe.rows)]
        target = Counter(chain.from_iterable(map(_get_strata, labels)))
        covered = Counter(chain.from_iterable(_get_strata(attempt.labels) for attempt in self._kept))
        indexes_by_strata = defaultdict[Strata, deque[int]](deque)
        for index in unfilled:
            indexes_by_strata[_get_strata(labels[index])].append(index)
        # Greedy selection. Coverage only grows, so an entry is re-evaluated when it reaches the top.
        heap, chosen = sorted((0.0, strata) for strata in indexes_by_strata), list[int]()
        while len(chosen) < self.shortfall:
            recorded_coverage, strata = heappop(heap)
            coverage = sum(covered[stratum] / target[stratum] for stratum in strata)
            if coverage == recorded_coverage:
                chosen.append(indexes_by_strata[strata].popleft())
                covered.update(strata)
            if indexes_by_strata[strata]:
                heappush(heap, (coverage, strata))
        return sorted(chosen)

    def _submit(self, row_index: int, attempt_indexes: Iterator[int]) -> PendingRow:
        """Request the next attempt at `row_index` that is not cached: a cached one has been filtered."""
        while True:
            slot = self._builder.plan.get_slot(row_index, next(attempt_indexes))
            requests = self._builder.build_requests(slot)
            if not any(map(self._client.get_cached_reply, requests)):
                break
        request = requests[slot.generator_index]
        save_attempt(self._client, attempt := Attempt.from_slot(slot, request, self._builder))
        return attempt, self._client.run_steps(self._row_generator.generate(attempt, request))

    def _compute_window(self) -> int:
        """Return how many rows may be pending. It starts small, so that a run with no yield costs little."""
        if self._uses_batch_api:
            return TRIAL_BATCH_SIZE if self._is_trial else self._recipe.rows
        window = INITIAL_WINDOW + self._client.concurrency
        window += 0 if self._is_trial else min(2 * len(self._kept), MAX_WINDOW_GROWTH)
        budget, tracker = self._recipe.budget, self._client.tracker
        if budget is None:
            return window
        if not tracker.total_cost:
            return self._client.concurrency
        # Leave enough of the budget to judge the pending rows.
        affordable_calls = (budget - tracker.total_cost) / tracker.total_cost * tracker.call_count
        calls_per_row = (
            2 * self._recipe.answers + 2 * bool(self._recipe.answer_models) + 2 * (self._recipe.answers > 1)
        )
        return max(1, min(window, int(affordable_calls / calls_per_row / 2)))

    def _run_pass(self, submissions: Iterator[PendingRow]) -> None:
        """Filter and judge the replies of `submissions`, which sends each request when it is advanced."""
        generating: deque[PendingRow] = deque()
        judging: deque[tuple[Attempt, Row, Future[Reply] | None]] = deque()
        has_more = True
        while has_more or generating:
            has_more = self._fill_window(submissions, generating)
            generated = self._collect_rows(generating)
            redact_rows(rows := [row for _, row in generated])
            self._filters.apply(rows)
            judging.extend((attempt, row, self._filters.request_scores(row)) for attempt, row in generated)
            # Block on a score only when there is no other work. A trial batch is scored in full.
            has_other_work = bool(generating or (has_more and not self._uses_batch_api))
            while judging:
                scores = judging[0][2]
                if scores and not scores.done() and has_other_work and len(judging) < self._compute_window():
                    break
                self._finalize_row(*judging.popleft())

    def _fill_window(self, submissions: Iterator[PendingRow], generating: deque[PendingRow]) -> bool:
        """Move `submissions` to `generating` until the window is full. Return whether more may remain."""
        all_cached = True
        while len(generating) < self._compute_window() or (all_cached and len(generating) < MAX_FILTER_BATCH):
            if (pending := next(submissions, None)) is None:
                return False
            generating.append(pending)
            all_cached = all_cached and pending[1].done()
        return True

    def _collect_rows(self, generating: deque[PendingRow]) -> list[tuple[Attempt, Row]]:
        """Wait for the oldest reply, and take those after it that are ready. With the Batch API, take all."""
        rows: list[tuple[Attempt, Row]] = []
        while generating and (
            not rows or self._uses_batch_api or (generating[0][1].done() and len(rows) < MAX_FILTER_BATCH)
        ):
            attempt, future = generating.popleft()
            while not future.done():
                wait([future], timeout=1)
                self._update_progress()
            if row := future.result():
                ngrams = get_word_ngrams(f"{row.system} {row.prompt} {row.answer}", COPIED_NGRAM_LENGTH)
                if not row.rejection and not self._prompt_ngrams.isdisjoint(ngrams):
                    row.reject("copies the brief")
                rows.append((attempt, row))
        return rows

    def _collect_prompt_ngrams(self) -> set[tuple[str, ...]]:
        """Return the word n-grams of the generation prompts: built-in, current and those of earlier runs."""
        texts = set(self._client.cache.metadata["generation_prompt"].values())
        for prompts in (load_prompts(self._builder.profile), self._builder.prompts):
            briefs = (task.brief for task in (*prompts.tasks.values(), *prompts.passage_tasks.values()))
            for text in (prompts.writer, prompts.brief, prompts.passage_brief, prompts.evolve, *briefs):
                if text not in texts and self._client.can_send:
                    self._client.cache.set_metadata("generation_prompt", hash_text(text)[:16], text)
                texts.add(text)
        return {ngram for text in texts for ngram in get_word_ngrams(text, COPIED_NGRAM_LENGTH)}

    def _finalize_row(self, attempt: Attempt, row: Row, scores: Future[Reply] | None) -> None:
        self._filters.apply_scores(row, scores)
        self._candidates.append(row)
        self._is_trial = False
        if not row.rejection:
            self._kept.append(attempt)
        # Retries are concentrated in the hardest cells, and would understate the yield.
        is_representative = attempt.attempt_index % ATTEMPTS_PER_CELL == 0 or not self._kept
        if is_representative and attempt.key not in self._unplanned_keys:
            self._yield_sample.append(row)
            abort_if_yield_is_low(list(self._yield_sample), self._recipe.min_yield, self._client)
        self._update_progress()

    def _update_progress(self) -> None:
        tracker = self._client.tracker
        has_price = any(model.price for model in self._recipe.called_models)
        usage = f"${tracker.total_cost:.2f}" if has_price else f"{tracker.token_count:,} tokens"
        rejected_count = len(self._candidates) - len(self._kept)
        self._bar.set_postfix_str(f"rejected {rejected_count:,}, spent {usage}", refresh=False)
        self._bar.update(len(self._kept) - self._bar.n)


def answer_questions(
    questions: Sequence[Row], builder: RequestBuilder, filters: Filters, client: Client
) -> list[Row]:
    """Return every candidate answer to `questions`. One that fails a check or the judge is tried again."""
    generator, candidates = RowGenerator(builder, filters.judge), list[Row]()
    client.collect_outstanding_jobs()
    # Small blocks leave a stopped run with judged rows.
    uses_batch_api = any(model.batch for model in builder.recipe.called_models)
    block_size = len(questions) if uses_batch_api else INITIAL_WINDOW * client.concurrency
    blocks = list(batched(range(len(questions)), block_size))
    for block in track_progress(blocks, description="answering", unit="block"):
        answered: dict[int, Row] = {}
        for attempt_index in range(ATTEMPTS_PER_CELL):
            futures = {
                index: client.run_steps(generator.answer_question(questions[index], index, attempt_index))
                for index in block
                if index not in answered
            }
            rows = {index: row for index, future in futures.items() if (row := future.result())}
            redact_rows(list(rows.values()))
            filters.check(list(rows.values()))
            for row, scores in [(row, filters.request_scores(row)) for row in rows.values()]:
                filters.apply_scores(row, scores)
            answered |= {index: row for index, row in rows.items() if row.rejection in _FINAL_OUTCOMES}
            candidates += rows.values()
        filters.deduplicate([answered[index] for index in sorted(answered)])
        abort_if_yield_is_low(candidates[-MAX_YIELD_SAMPLE:], builder.recipe.min_yield, client)
    return candidates


def abort_if_yield_is_low(sample: list[Row], min_yield: float, client: Client) -> None:
    kept_count = len(select_kept(sample))
    if len(sample) >= MIN_YIELD_SAMPLE and kept_count < min_yield * len(sample):
        client.abort(
            f"the yield collapsed: {kept_count} of the last {len(sample)} rows passed "
            f"({format_counts(count_rejections(sample))}), which is below min_yield ({min_yield:g}); "
            "try another model, more topics or less strict filters"
        )
