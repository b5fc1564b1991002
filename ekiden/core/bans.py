"""Turns `allowed_token_ids` and `bad_words` into what the sampler takes."""

import numpy as np

from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import ModelLimits, check_ids
from ekiden.core.sampling import MAX_BAD_WORD_TOKENS, Bans, SamplingParams
from ekiden.core.tokenizer import Tokenizer


def plan_bans(params: SamplingParams, tokenizer: Tokenizer, limits: ModelLimits) -> Bans | None:
    """Return the request's bans, if it has any. They always leave a token, unless a grammar takes that too."""
    if not (params.allowed_token_ids or params.bad_words):
        return None
    check_ids("allowed_token_ids", params.allowed_token_ids, limits.vocab_size)
    allowed = np.full(limits.vocab_size, not params.allowed_token_ids)
    allowed[list(params.allowed_token_ids)] = True
    words = {ids for word in params.bad_words for ids in _spellings(word, tokenizer) if max(ids) < limits.vocab_size}
    allowed[[ids[0] for ids in words if len(ids) == 1]] = False
    held_back = [*params.stop_token_ids, *(() if params.ignore_eos else limits.eos_token_ids)]
    at_risk = {ids[-1] for ids in words}.union(held_back if params.min_tokens else ())
    if at_risk.issuperset(np.flatnonzero(allowed)[: len(at_risk) + 1].tolist()):
        field = "allowed_token_ids" if params.allowed_token_ids else "bad_words"
        raise InvalidRequestError(field, "must leave a token that ends no bad word, and that min_tokens allows")
    bitmask = np.packbits(allowed, bitorder="little").tobytes().hex()
    return Bans(bitmask, tuple(sorted(ids for ids in words if len(ids) > 1)))


def _spellings(word: str, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Return the word's tokens as it starts a text, and as it follows a space."""
    bare = word.lstrip(" ") or word
    spellings = [tuple(tokenizer.encode_markup(text)) for text in (bare, f" {bare}")]
    if not 0 < len(spellings[0]) <= MAX_BAD_WORD_TOKENS:
        raise InvalidRequestError("bad_words", f"each must have from 1 to {MAX_BAD_WORD_TOKENS} tokens")
    return [ids for ids in spellings if 0 < len(ids) <= MAX_BAD_WORD_TOKENS + 1]
