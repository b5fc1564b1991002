"""`truncate_prompt_tokens`: a prompt keeps only its last tokens."""

import sys

from ekiden.core.request import ModelLimits
from ekiden.core.sampling import SamplingParams
from ekiden.core.tokenizer import Tokenizer


def most_to_encode(params: SamplingParams, limits: ModelLimits) -> int:
    """Return the tokens past which a text is refused without being encoded."""
    return sys.maxsize if params.truncate_prompt_tokens else limits.max_model_len


def truncate(
    ids: list[int], params: SamplingParams, limits: ModelLimits, adding_specials: Tokenizer | None = None
) -> list[int]:
    """Return the tokens that are kept. If a tokenizer has put special tokens such as BOS first, they stay."""
    count = params.truncate_prompt_tokens
    if count == -1:
        count = max(1, limits.max_model_len - (params.max_tokens or 1))
    if not count or len(ids) <= count:
        return ids
    added = 0
    if tokenizer := adding_specials:
        added = min(count - 1, tokenizer.encode("a", 1).index(tokenizer.encode_markup("a")[0]))
    return ids[:added] + ids[added - count :]
