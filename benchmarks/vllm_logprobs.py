"""Write vLLM's logprobs of a prompt's tokens, for `python -m tests.accuracy`. Run it with vLLM's Python."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(model: str, kv_cache_dtype: str, file: str) -> None:
    """The file holds the tokens, and is overwritten with the logprobs of all but the first."""
    tokens = json.loads(Path(file).read_text())
    small = {"max_model_len": len(tokens) + 1, "max_num_batched_tokens": 4096, "max_num_seqs": 1}
    memory = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 2**28}
    llm = LLM(model, kv_cache_dtype=kv_cache_dtype, enforce_eager=True, **small, **memory)
    (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    scored = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
    Path(file).write_text(json.dumps([entries[token].logprob for token, entries in scored]))


if __name__ == "__main__":
    main(*sys.argv[1:])
