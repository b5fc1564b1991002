"""An encoder, a prefill and a decode worker behind a router, all in one event loop."""

import secrets
from dataclasses import dataclass

from ekiden.decode_service.service import DecodeService
from ekiden.encoder_service.service import EncoderService
from ekiden.prefill_service.service import PrefillService
from ekiden.router.chat.conversation import Conversation, Turn
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.request import Request
from ekiden.router.router import Router
from tests.in_one_loop import Members, whole_answer
from tests.vision import file_of, picture

ENCODER_BLOCKS = 9
SMALL_FILES = [file_of(picture(200, 150, seed)) for seed in range(2)]  # A page each.
FILES = [file_of(picture(500, 400, seed)) for seed in range(9)]  # Each fills three blocks.


@dataclass
class Trio:
    router: Router
    members: Members
    prefill: PrefillService
    decode: DecodeService
    encoder: EncoderService

    async def ask(self, *files, max_tokens=5, salt="", priority=0):
        """Without a salt, it is never served from a cache."""
        prompt = Conversation([Turn("user", [*(ImageSource("image", file) for file in files), "And?"])])
        fields = {"max_tokens": max_tokens, "seed": 0, "logprobs": 1, "ignore_eos": True}
        return await whole_answer(
            self.router, Request("", [prompt], fields, salt or secrets.token_hex(), priority=priority)
        )

    def is_idle(self):
        statuses = [worker.status() for worker in (self.prefill, self.decode, self.encoder)]
        return not any(
            one.blocks["held"] or one.running or one.waiting or one.counts["embedding_pages_held"] for one in statuses
        )

    def count(self, name):
        return sum(worker.status().counts[name] for worker in (self.prefill, self.decode, self.encoder))

    def resubmissions(self, reason):
        return self.router.metrics.registry.get_sample_value("ekiden_resubmissions_total", {"reason": reason}) or 0
