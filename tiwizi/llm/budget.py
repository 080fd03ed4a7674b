"""Tracks usage and enforces the budget, over all runs that share a response cache."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from tiwizi.errors import TiwiziError
from tiwizi.llm.errors import CallError, RunAbortedError
from tiwizi.llm.model import Model
from tiwizi.llm.response_cache import CallInfo, CompletionRecord, ResponseCache


class BudgetTracker:
    """Limits the cost of the calls recorded in `cache` to `budget` US dollars, at the prices of `models`.

    A call whose cost is not known yet counts at its maximum: one in flight, one in an outstanding batch
    job, and one whose response never arrived.
    """

    def __init__(self, cache: ResponseCache, models: Sequence[Model], budget: float | None) -> None:
        unpriced = [model.name for model in models if model.price is None]
        if budget is not None and unpriced:
            raise TiwiziError(
                f"a budget needs the price of {unpriced[0]}: give --price {unpriced[0]}=IN,OUT, "
                "in US dollars per million tokens"
            )
        self._models = {model.name: model for model in models}
        self._budget = budget
        self._cache = cache
        self._reservations: list[float] = []
        self._in_flight_costs: list[float] = []
        self._unanswered_cost: float = cache.metadata["budget"].get("unanswered", 0.0)
        self._reservation_lock = asyncio.Lock()
        self._reservation_released = asyncio.Event()
        self.total_cost = 0.0
        self.call_count = self.token_count = 0
        self.usage: dict[str, dict[str, Any]] = {}
        for records in cache.records.values():
            for record in records:
                self.add_usage(record)
        self.update_outstanding_cost()

    def add_usage(self, record: CompletionRecord) -> None:
        cost = record.cost
        if cost is None and record.model in self._models:  # The price was first given in a later run.
            cost = self._models[record.model].compute_cost(record.tokens_in, record.tokens_out)
        counts = {"calls": 1, "tokens_in": record.tokens_in, "tokens_out": record.tokens_out}
        counts |= {outcome: int(record.outcome == outcome) for outcome in ("truncated", "refused")}
        usage = self.usage.setdefault(record.model, {**dict.fromkeys(counts, 0), "cost": None})
        for name, count in counts.items():
            usage[name] += count
        self.call_count += 1
        self.token_count += record.tokens_in + record.tokens_out
        if cost is not None:
            usage["cost"] = (usage["cost"] or 0.0) + cost
            self.total_cost += cost

    def update_outstanding_cost(self) -> None:
        """Recompute the maximum cost of earlier runs' batch jobs. Call it before this run submits any."""
        self._outstanding_costs: dict[str, float] = {}
        for job in self._cache.find_outstanding_jobs():
            cost = sum(call.max_cost or 0.0 for call in job.calls.values())
            self._outstanding_costs[job.model] = self._outstanding_costs.get(job.model, 0.0) + cost

    @asynccontextmanager
    async def reserve(self, call: CallInfo) -> AsyncIterator[None]:
        """Reserve the maximum cost of `call`, waiting for other calls to release theirs if necessary."""
        if self._budget is None or not call.max_cost:
            yield
            return
        async with self._reservation_lock:
            while self._get_committed_cost() + call.max_cost > self._budget:
                if not self._reservations:
                    raise RunAbortedError(self._describe_exhaustion(call.max_cost))
                self._reservation_released.clear()
                await self._reservation_released.wait()
        self._reservations.append(call.max_cost)
        try:
            yield
        finally:
            self._reservations.remove(call.max_cost)
            self._reservation_released.set()

    @contextmanager
    def track_in_flight(self, call: CallInfo) -> Iterator[None]:
        """Persist the maximum cost of `call` while it runs: it may be billed after a timeout or a kill."""
        if self._budget is None or not call.max_cost:
            yield
            return
        self._in_flight_costs.append(call.max_cost)
        self._save_unanswered_cost()
        try:
            yield
        except CallError as error:
            self._unanswered_cost += call.max_cost * error.may_be_billed
            raise
        finally:
            self._in_flight_costs.remove(call.max_cost)
            self._save_unanswered_cost()

    def _get_committed_cost(self) -> float:
        pending_cost = sum(self._reservations) + sum(self._outstanding_costs.values())
        return self.total_cost + self._unanswered_cost + pending_cost

    def _describe_exhaustion(self, max_cost: float) -> str:
        parts = [
            f"the budget of ${self._budget:g} does not cover another call, which may cost ${max_cost:.4f}",
            f"${self.total_cost:.4f} is spent",
        ]
        if self._unanswered_cost:
            parts.append(f"calls that got no response may cost ${self._unanswered_cost:.4f}")
        parts += [
            f"outstanding batch jobs of {name} may cost ${cost:.4f} until a run with it collects them"
            for name, cost in self._outstanding_costs.items()
            if cost
        ]
        return "; ".join(parts)

    def _save_unanswered_cost(self) -> None:
        self._cache.set_metadata("budget", "unanswered", self._unanswered_cost + sum(self._in_flight_costs))
