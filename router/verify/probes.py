"""The seeded requests, and the comparison of their answers."""

import io
import random
import string
from array import array
from typing import NamedTuple

from PIL import Image

from ekiden.core.images import LOW_DETAIL
from ekiden.core.sampling import MAX_LOGPROBS, Sampling, TokenLogprobs
from ekiden.router.chat.conversation import Conversation, Turn
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.verify.order import MIN_PROMPT_TOKENS

ANSWER_TOKENS = 16
_IMAGE_SIDES = 160, 320
IMAGE_TOKENS = 320  # About the most that a model makes of such an image.
_QUESTION_WORDS = 70  # Each is a token at least, so even a small image's prompt is handed off.


class Probe(NamedTuple):
    sampling: Sampling
    tokens: "array[int]"
    conversation: Conversation | None = None  # With an image. It takes the place of the tokens.

    @property
    def prefix(self) -> "Probe":
        """A request that leaves the first half of the prompt in a cache."""
        return Probe(self.sampling._replace(max_tokens=1), self.tokens[: len(self.tokens) // 2])


class Answer(NamedTuple):
    tokens: tuple[int, ...]
    logprobs: tuple[bytes, ...]  # As the worker packed them, so equal bytes are equal bits.

    def difference(self, expected: "Answer") -> str:
        """Say where it first differs."""
        steps = zip(self.tokens, self.logprobs, expected.tokens, expected.logprobs, strict=True)
        for index, (token, packed, expected_token, expected_packed) in enumerate(steps):
            if token != expected_token:
                return f"token {index} is {token}, not {expected_token}"
            if packed != expected_packed:
                got, wanted = (TokenLogprobs.from_bytes(entry).logprob for entry in (packed, expected_packed))
                if got == wanted:
                    return f"token {index} has other top logprobs"
                return f"token {index} has the logprob {got:.9g}, not {wanted:.9g}"
        return ""


def text_probes(seed: int, count: int, most_tokens: int, vocab_size: int) -> list[Probe]:
    """Prompts that all differ, so that mixing up their blocks shows. The first is the longest."""
    rng, least = random.Random(seed), max(MIN_PROMPT_TOKENS, most_tokens // 2)
    lengths = [most_tokens, *(rng.randint(least, most_tokens) for _ in range(count - 1))]
    return [Probe(_sampling(rng), array("I", rng.choices(range(vocab_size), k=length))) for length in lengths]


def image_probes(seed: int, count: int) -> list[Probe]:
    rng, probes = random.Random(seed), []
    for _ in range(count):
        width, height = (rng.randint(*_IMAGE_SIDES) for _ in range(2))
        Image.frombytes("RGB", (width, height), rng.randbytes(width * height * 3)).save(file := io.BytesIO(), "JPEG")
        question = " ".join(rng.choices(string.ascii_lowercase, k=_QUESTION_WORDS))
        turn = Turn("user", [ImageSource("image", file.getvalue(), LOW_DETAIL), question])
        probes.append(Probe(_sampling(rng), array("I"), Conversation([turn])))
    return probes


def _sampling(rng: random.Random) -> Sampling:
    return Sampling(ANSWER_TOKENS, rng.getrandbits(64), temperature=1.0, logprobs=MAX_LOGPROBS)
