"""One run of `ekiden verify`. It makes one check at a time, so it adds little to a cluster's load."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ekiden.core.errors import EkidenError, InvalidRequestError, UnavailableError
from ekiden.core.rpc import differences
from ekiden.protos.internal_pb2 import Trace
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.links import DecodeLink, EncoderLink, WorkerLink
from ekiden.router.provenance import Provenance
from ekiden.router.router import NOT_READY, Router
from ekiden.router.verify.checks import Check, Outcome, Reference, Results, describe, first_error
from ekiden.router.verify.order import MIN_PROMPT_TOKENS, Order
from ekiden.router.verify.paths import Path, cache_room, choose_links, group_workers
from ekiden.router.verify.probes import ANSWER_TOKENS, IMAGE_TOKENS, Answer, Probe, image_probes, text_probes
from ekiden.router.verify.sender import Sender

Report = Callable[[dict[str, Any]], Awaitable[None]]


class _StoppedError(EkidenError):
    """The run cannot go on."""


class Verification:
    def __init__(self, router: Router, order: Order, trace: Trace, report: Report) -> None:
        """Plan the run, or refuse the order. `report` gets each finding, under the name of its kind."""
        self._fleet, self._order, self._sender, self._report = router.fleet, order, Sender(router, trace), report
        self._workers = _select_workers(router.fleet, order)
        usable = router.fleet.usable_encoders(Provenance(""))
        self._groups = group_workers([w for w in self._workers if w in usable or not isinstance(w, EncoderLink)])
        self._links = [choose_links(group, order.max_links // len(self._groups)) for group in self._groups]
        self._engines = [worker.status for worker in self._workers if not isinstance(worker, EncoderLink)]
        self._room = min(status.max_model_len for status in self._engines) - ANSWER_TOKENS
        if self._room < MIN_PROMPT_TOKENS:
            raise UnavailableError(f"verifying needs a --max-model-len of {MIN_PROMPT_TOKENS + ANSWER_TOKENS} or more")
        self._faulty: set[Path] = set()

    async def run(self) -> None:
        num_links = sum(group.num_links for group in self._groups)
        plan = {"workers": len(self._workers), "links": num_links, "links_checked": sum(map(len, self._links))}
        await self._report({"plan": plan})
        stopped = None
        try:
            await self._check_all()
        except _StoppedError as error:
            stopped = str(error)
        await self._report_rates()
        await self._report({"end": {"stopped": stopped}})

    async def _check_all(self) -> None:
        order, vocab_size = self._order, min(status.vocab_size for status in self._engines)
        length = min(order.prompt_tokens, self._room)
        texts = await asyncio.to_thread(text_probes, order.seed, order.load, length, vocab_size)
        references = []
        for group, links in zip(self._groups, self._links, strict=True):
            paths = [*(Path("local", decode) for decode in group.decodes), *_of_kind(links, "hand-off")]
            if reference := await self._elect_and_check(paths, links, texts):
                references.append(reference)
                for path in _of_kind(links, "pull"):
                    await self._check_path(path, links, texts, reference)
            if paths := _of_kind(links, "image"):
                await self._elect_and_check(paths, links, await asyncio.to_thread(image_probes, order.seed, order.load))
        await self._report_strangers(references)

    async def _elect_and_check(self, paths: list[Path], links: list[Path], probes: list[Probe]) -> Reference | None:
        """Take the answer of most paths for right, and check them all against it. Local ones outvote the others."""
        checks = [Check(path, decode, False, probes[:1]) for path in paths if (decode := self._decode_of(path, links))]
        cold = {check.path: await self._run(check) for check in checks}
        answers = {path: answer for path, attempts in cold.items() if isinstance(answer := attempts[-1][0], Answer)}
        if not answers:
            for path, attempts in cold.items():
                await self._note(path, "failed", str(first_error(attempts[-1])))
            return None
        local, votes = Counter(answers[path] for path in _of_kind(list(answers), "local")), Counter(answers.values())
        support = {answer: (local[answer], count) for answer, count in votes.items()}
        best = max(answers, key=lambda path: support[answers[path]])
        reference = Reference(best, [answers[best]])
        if list(support.values()).count(support[answers[best]]) > 1:
            await self._report({"tie": {"path": str(best)}})
        for path, attempts in cold.items():
            await self._note(path, *reference.judge(attempts))
        reference = await self._extend(reference, next(check for check in checks if check.path == best), probes[1:])
        for path in paths:
            await self._check_path(path, links, probes, reference)
        return reference

    async def _extend(self, reference: Reference, check: Check, probes: list[Probe]) -> Reference:
        """Add the answers to more probes, each sent alone."""
        for probe in probes:
            if not isinstance(answer := (await self._run(check._replace(probes=[probe])))[-1][0], Answer):
                await self._note(check.path, "failed", str(answer))
                raise _StoppedError(f"{check.path} was to give the answers to compare with")
            reference = reference._replace(answers=[*reference.answers, answer])
        return reference

    async def _check_path(self, path: Path, links: list[Path], probes: list[Probe], reference: Reference) -> None:
        """Make all of a path's checks but the one that is cold and alone, which its vote was."""
        if not (decode := self._decode_of(path, links)):
            await self._note(path, "skipped", f"no hand-off from {path.target.id} has passed", path.kind == "pull")
            return
        conditions = [(False, len(probes))] if path.kind != "pull" and probes[1:] else []
        if path.kind == "image" or (path.source or path.target).status.prefix_cache:
            most = min(len(probes), cache_room(path, len(probes[0].tokens) or IMAGE_TOKENS))
            conditions += [(True, count) for count in sorted({1, most})]
        for cached, count in conditions:
            attempts = await self._run(Check(path, decode, cached, probes[:count]))
            await self._note(path, *reference.judge(attempts), cached, count)

    def _decode_of(self, path: Path, links: list[Path]) -> DecodeLink | None:
        """The worker that samples for a path. For prefill it is one whose hand-off has passed, to keep them apart."""
        if isinstance(path.target, DecodeLink):
            return path.target
        sound = (
            link for link in _of_kind(links, "hand-off") if link.source is path.target and link not in self._faulty
        )
        decodes = [link.target for link in sound if isinstance(link.target, DecodeLink)]
        # One that holds the prefix reads only the rest, as in a conversation's later turns.
        return min(decodes, key=lambda decode: decode is not path.source, default=None)

    async def _run(self, check: Check) -> list[Results]:
        attempts = await check.run(self._sender, self._order.timeout)
        if dead := [worker.id for worker in self._workers if worker.died]:  # Going on might kill the others too.
            raise _StoppedError(f"{' and '.join(dead)} died during {check.path}")
        return attempts

    async def _note(self, path: Path, outcome: Outcome, detail: str, cached: bool = False, requests: int = 1) -> None:
        if outcome != "same":
            self._faulty.add(path)
        await self._report({"check": describe(path, outcome, detail, cached, requests)})

    async def _report_strangers(self, references: Sequence[Reference]) -> None:
        """Report the groups whose answers differ from the first's, and the workers that are in none."""
        for other in references[1:]:
            outcome, detail = references[0].judge([[*other.answers]])
            if outcome != "same":
                unlike = differences(references[0].path.target.status.fingerprint, other.path.target.status.fingerprint)
                await self._note(other.path, outcome, f"{detail}, with which it does not pair: {unlike}")
        grouped, decode = {worker for group in self._groups for role in group for worker in role}, self._first_decode
        for worker in self._workers:
            if worker not in grouped:
                path = Path("image" if isinstance(worker, EncoderLink) else "hand-off", decode, worker)
                why = self._fleet.refusals(decode).get(worker.id, "routers prefer other encoders' weights or settings")
                await self._note(path, "failed", f"no decode worker uses {worker.id}: {why}")

    @property
    def _first_decode(self) -> DecodeLink:
        return self._groups[0].decodes[0]

    async def _report_rates(self) -> None:
        checked = {(path.source.id, path.target.id) for links in self._links for path in links if path.source}
        for status in await self._fleet.describe():
            for link in status.links:
                if (link.peer, status.id) in checked:
                    rate = {"bytes_per_second": round(link.bytes_per_second), "mapped": link.mapped}
                    ends = {"source": link.peer, "target": status.id}
                    await self._report({"link": ends | rate | {"refusal": link.refusal or None}})


def _of_kind(paths: list[Path], kind: str) -> list[Path]:
    return [path for path in paths if path.kind == kind]


def _select_workers(fleet: Fleet, order: Order) -> list[WorkerLink]:
    """Return the order's workers, shuffled so that another seed takes other links of a large fleet."""
    if not fleet.ready:
        raise UnavailableError(NOT_READY)
    by_id = {worker.id: worker for worker in fleet.workers if worker.takes()}
    if unknown := [id_ for id_ in order.workers if id_ not in by_id]:
        raise InvalidRequestError("workers", f"{unknown[0]} is not up, or is draining")
    workers = [by_id[id_] for id_ in sorted(set(order.workers) or by_id)]
    if not any(isinstance(worker, DecodeLink) for worker in workers):
        raise InvalidRequestError("workers", "one must be a decode worker, as only those sample")
    random.Random(order.seed).shuffle(workers)
    return workers
