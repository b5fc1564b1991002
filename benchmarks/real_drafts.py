"""What drafts yield with trained weights, for one stream. It exits with 1 if one changes a token or a logprob."""

import argparse
import sys
import time

from ekiden import LLM, SamplingParams

_CODE = '''def mean_price(orders):
    """Return the mean price of the orders that were paid."""
    total = 0
    count = 0
    for order in orders:
        if order.status == "paid":
            total += order.price
            count += 1
    if count == 0:
        raise ValueError("no order was paid")
    return total / count
'''
TASKS = {
    "editing": f"Rename the variable `total` to `revenue`, and repeat the whole function.\n\n```python\n{_CODE}```",
    "writing": "Explain in one paragraph why the sky is blue.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2, help="of each task, with another seed each")
    arguments, expected = parser.parse_args(), {}
    print(f"{'--draft':40}{'tokens':>7}{'task':>9}{'tokens/s':>10}{'accepted':>14}")
    for draft, count in (
        ("none", None),
        ("ngram", None),
        ("ngram", 3),
        (arguments.drafter, None),
        (arguments.drafter, 3),
    ):
        with LLM(arguments.model, draft=draft, draft_tokens=count, max_model_len=1024, max_requests=8) as llm:
            for task, prompt in TASKS.items():
                before, start, outputs = llm._engine.counts, time.monotonic(), []
                for seed in range(arguments.rounds):
                    params = SamplingParams(seed=seed, temperature=0.6, max_tokens=128, logprobs=0)
                    outputs += llm.chat([{"role": "user", "content": prompt}], params, progress=False)[0].outputs
                rate = sum(len(output.token_ids) for output in outputs) / (time.monotonic() - start)
                right, drafted = (
                    llm._engine.counts[f"draft_tokens{end}"] - before[f"draft_tokens{end}"] for end in ("_accepted", "")
                )
                print(f"{draft:40}{count or 'auto':>7}{task:>9}{rate:>10.1f}{right:>7} of {drafted}", flush=True)
                if expected.setdefault(task, outputs) != outputs:
                    sys.exit("the answer has changed")


if __name__ == "__main__":
    main()
