"""The workloads, and the requests that each consists of."""

import base64
import random
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

# Special tokens tend to have the lowest ids.
FIRST_TOKEN = 100
_LONGEST_OVER_MEDIAN = 12


class Conversation(NamedTuple):
    """One request, and for a multi-turn workload those that follow it."""

    body: dict[str, Any]
    later_turns: list[list[Any]]  # The tokens that each adds to the last prompt and its answer, or the messages.
    arrival: float  # Seconds after the start.


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int  # Conversations, if they have several turns.
    prompt_tokens: int
    output_tokens: int
    shared_prefix: int = 0  # Tokens with which every prompt starts.
    rate: float | None = None  # Requests arrive this many a second, whether or not earlier ones have ended.
    turns: int = 1  # Each turn adds as many tokens as the first has after the shared prefix.
    image_sides: tuple[int, int] | None = None  # Each request has a new JPEG, with sides in this range of pixels.
    varied: bool = False  # Lengths are log-normal around the given ones, and sampling has top-k and top-p.

    def scaled(self, scale: float) -> Self:
        def shrink(size: float) -> int:
            return max(2, int(size * scale))

        return replace(
            self,
            concurrency=max(1, int(self.concurrency * scale)),
            requests=shrink(self.requests),
            prompt_tokens=shrink(self.prompt_tokens),
            output_tokens=shrink(self.output_tokens),
            shared_prefix=int(self.shared_prefix * scale),
            rate=self.rate and shrink(self.rate),
            turns=shrink(self.turns) if self.turns > 1 else 1,
            image_sides=self.image_sides and (shrink(self.image_sides[0]), shrink(self.image_sides[1])),
        )

    def conversations(self, vocab: int, rng: random.Random) -> list[Conversation]:
        """Draw all that will be sent, so that no time goes on it during the measurement."""
        prefix, images = random_tokens(self.shared_prefix, vocab, rng), self._image_urls(rng)
        conversations = []
        for index, (arrival, prompt_tokens, output_tokens) in enumerate(self._schedule(rng)):
            body: dict[str, Any] = {"max_tokens": output_tokens}
            later_turns: list[list[Any]]
            if self.varied:
                body |= {"top_k": 20, "top_p": 0.95}
            if images:
                own = images[index * self.turns : (index + 1) * self.turns]
                question, *questions = (_question(url, prompt_tokens) for url in own)
                answer = {"role": "assistant", "content": "w11 " * output_tokens}
                body["messages"], later_turns = [question], [[answer, later] for later in questions]
            else:
                first, *later_turns = (
                    random_tokens(prompt_tokens - len(prefix), vocab, rng) for _ in range(self.turns)
                )
                body["prompt"] = prefix + first
            conversations.append(Conversation(body, later_turns, arrival))
        return conversations

    def _schedule(self, rng: random.Random) -> list[tuple[float, int, int]]:
        """Return each conversation's arrival time, prompt tokens and output tokens."""
        if not self.varied:
            pauses = (rng.expovariate(self.rate) if self.rate else 0.0 for _ in range(self.requests - 1))
            return [(arrival, self.prompt_tokens, self.output_tokens) for arrival in accumulate(pauses, initial=0.0)]

        fixed_rng = random.Random(0)  # Lengths with a long tail would otherwise make each run a different load.

        def vary(median: int, sigma: float) -> int:
            return max(2, int(median * min(_LONGEST_OVER_MEDIAN, fixed_rng.lognormvariate(0, sigma))))

        arrival, schedule = 0.0, []
        for _ in range(self.requests):
            pause = fixed_rng.expovariate(1)
            arrival += pause / self.rate if self.rate else 0.0
            schedule.append((arrival, vary(self.prompt_tokens, 1.0), vary(self.output_tokens, 0.7)))
        return schedule

    def _image_urls(self, rng: random.Random) -> list[str]:
        if not self.image_sides:
            return []
        from ekiden.bench.photos import photos  # Every command imports this module, and few need Pillow.

        files = photos(self.requests * self.turns, self.image_sides, rng)
        return [f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in files]


def _question(image_url: str, words: int) -> dict[str, Any]:
    content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": "w10 " * words}]
    return {"role": "user", "content": content}


def random_tokens(count: int, vocab: int, rng: random.Random) -> list[int]:
    return rng.choices(range(FIRST_TOKEN, vocab), k=count)


WORKLOADS = {
    "single": Workload(1, 4, 1024, 256),
    "chat": Workload(64, 192, 1024, 256),
    "saturate": Workload(256, 512, 1024, 256),
    "decode": Workload(256, 512, 128, 512),
    "long": Workload(16, 48, 8192, 256),
    "document": Workload(2, 6, 32_000, 128),
    "agent": Workload(24, 24, 4096 + 1536, 128, shared_prefix=4096, turns=6),
    "recall": Workload(64, 64, 4096 + 1536, 128, shared_prefix=4096, turns=6),
    "mixed": Workload(320, 320, 700, 160, rate=16, varied=True),
    "picture": Workload(1, 8, 32, 32, image_sides=(1024, 1024)),
    "photos": Workload(64, 192, 32, 128, image_sides=(224, 1344)),
    "pages": Workload(16, 48, 32, 256, image_sides=(1400, 2200)),
    "screens": Workload(1, 3, 32, 16, turns=40, image_sides=(896, 896)),
}
# These need only a context of 8,448 tokens, and no more of the API than `ignore_eos`.
DEFAULT_WORKLOADS = "single", "chat", "saturate", "decode", "long"

# A server may compile or allocate at its first large batch, top-k or image. These are sent first, and not timed.
BATCH_WARM_UP = Workload(64, 64, 64, 16, rate=200, varied=True)


def warm_ups(workloads: list[Workload]) -> list[Workload]:
    """Return the untimed workloads that reach the code which these will need."""
    needed = [BATCH_WARM_UP] if any(workload.varied for workload in workloads) else []
    if sides := [workload.image_sides for workload in workloads if workload.image_sides]:
        needed.append(Workload(8, 16, 32, 4, image_sides=(min(map(min, sides)), max(map(max, sides)))))
    return needed
