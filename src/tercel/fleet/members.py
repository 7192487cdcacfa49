"""The router's list of workers, and the one model that they serve."""

import asyncio
import logging
from collections import Counter

from tercel.cache.keys import BIGRAM
from tercel.core.hand_off import pairing_conflict
from tercel.core.output import Load
from tercel.fleet.card import Card
from tercel.fleet.config import RouterConfig
from tercel.fleet.policy import Policy
from tercel.fleet.totals import FleetTotals
from tercel.fleet.worker import Worker
from tercel.protocol.fields import Object
from tercel.server.logs import NEVER_HELD_BACK

logger = logging.getLogger("tercel")


class Fleet:
    """The workers. The fleet serves the model of the first worker to answer, until no listed worker has that model."""

    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self.workers: dict[str, Worker] = {}
        self.model: str | None = None
        self.policy = Policy(round_robin=config.policy == "round_robin")
        self.changed = asyncio.Event()
        self.retries = Counter[str]()  # by outcome
        self._totals = FleetTotals()
        self._watchers: set[asyncio.Task[None]] = set()
        self._warned: set[tuple[str, str | None]] = set()  # unused workers, with the reason that was logged

    def add(self, url: str) -> None:
        if url not in self.workers:
            logger.info("%s joins the fleet", url)
            self.workers[url] = Worker(url, self.config, self._review)
            watcher = asyncio.create_task(self.workers[url].watch())
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)

    def remove(self, url: str) -> None:
        """Send a worker no more requests. Its open requests run to their end."""
        logger.info("%s leaves the fleet", url)
        self.workers.pop(url).retire()
        self._totals.forget(url)
        self._review()

    def ready(self, model: str | None) -> list[tuple[Worker, Card]]:
        return [
            (worker, worker.card)
            for worker in self.workers.values()
            if worker.problem is None and worker.card is not None and worker.card.model == model
        ]

    def problem(self, worker: Worker) -> str | None:
        """Why a worker gets no requests, or None if it gets them."""
        if worker.problem is None and worker.card is not None and worker.card.model != self.model:
            return f"it serves {worker.card.model!r}, not {self.model!r} (see --served-model-name)"
        return worker.problem or self._unpaired(worker.card)

    def _unpaired(self, card: Card | None) -> str | None:
        """Why no decode worker can use this prefill worker, or None if one can."""
        if card is None or card.role != "prefill":
            return None
        decoders = [other for _, other in self.ready(self.model) if other.role == "decode"]
        conflicts = [pairing_conflict(card.pairing or {}, other.pairing or {}) for other in decoders]
        return next(iter(conflicts), "no decode worker is ready") if all(conflicts) else None

    def why_none(self) -> str:
        problems = [f"{url}: {self.problem(worker)}" for url, worker in list(self.workers.items())[:8]]
        return f"no worker is ready ({'; '.join(problems) or 'none is listed'})"

    def load(self) -> Load:
        """What the Tercel workers said at their last checks. Its counters never fall while the model stays."""
        return self._totals.update({worker.url: worker.load() for worker, _ in self.ready(self.model)})

    def describe(self) -> list[Object]:
        return [
            {
                "url": url,
                "ready": self.problem(worker) is None,
                "problem": self.problem(worker),
                "disaggregation_mode": worker.card and worker.card.role,
                "numerics_fingerprint": worker.card and worker.card.fingerprint,
                "caches": [
                    {
                        "state": cache.indexer.state,
                        "bigram_keys": cache.indexer.index.layout.keys == BIGRAM,
                        "block_size": cache.indexer.index.layout.page_size,
                        "blocks": len(cache.indexer.index.hashes),
                        "open_requests": cache.requests,
                    }
                    for cache in worker.caches
                ],
            }
            for url, worker in self.workers.items()
        ]

    def _review(self) -> None:
        """After a change in the workers: choose the model, and warn once of each worker that goes unused."""
        models = {url: worker.card.model for url, worker in self.workers.items() if worker.card}
        if models and self.model not in models.values():
            self.model = next(iter(models.values()))
            self._totals = FleetTotals()  # the metrics are labelled with the model
        unused = [url for url, model in models.items() if model != self.model]
        unused += [worker.url for worker, card in self.ready(self.model) if self._unpaired(card)]
        problems = {(url, self.problem(self.workers[url])) for url in unused}
        for url, problem in problems - self._warned:
            logger.warning("%s gets no requests: %s", url, problem, extra=NEVER_HELD_BACK)
        for url, _ in self._warned - problems:
            if url in self.workers and self.problem(self.workers[url]) is None:
                logger.info("%s now gets requests", url)
        self._warned = problems
        self.changed.set()
