"""Workers' statuses as Prometheus metrics, for a worker's own port and for a router's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.metrics_core import Metric

from ekiden.protos.internal_pb2 import WorkerStatus

# Those that end in _total are counters.
_HELP = {
    "running": "Sequences or images that it works on.",
    "waiting": "Sequences or images that wait for room.",
    "queued_tokens": "Prompt tokens that it has yet to compute or receive.",
    "pool_usage_ratio": "The share of its fullest pool of blocks or slots that is held.",
    "blocks": "Blocks of its KV cache, or of an encoder's pool.",
    "window_blocks": "Blocks of the layers with a sliding window, if others have full attention.",
    "slots": "Slots of recurrent state.",
    "host_blocks": "Blocks of its host cache.",
    "memory_bytes": "Its memory budget.",
    "blocks_zeroed_total": "Blocks cleared before reuse.",
    "graph_steps_total": "Steps replayed from a CUDA graph.",
    "eager_steps_total": "Steps launched kernel by kernel.",
    "preemptions_total": "Sequences that gave up their blocks.",
    "prefix_lookup_tokens_total": "Tokens looked for in its prefix cache.",
    "prefix_hit_tokens_total": "Tokens found in its prefix cache.",
    "prompt_tokens_computed_total": "Prompt tokens that it has computed.",
    "draft_tokens_total": "Drafts that the model has verified.",
    "draft_tokens_accepted_total": "Drafts that equalled the model's own token.",
    "blocks_offloaded_total": "Blocks copied to its host cache.",
    "blocks_restored_total": "Blocks copied back from its host cache.",
    "pulls_total": "Prefixes pulled from peers.",
    "pulled_tokens_total": "Tokens of those prefixes.",
    "masks_made_ahead_total": "Grammar masks that were made beside the steps, as they may be slow.",
    "pulls_failed_total": "Prefixes that were computed because a pull failed.",
    "pulls_evicted_total": "Prefixes that were computed because their holder evicted them first.",
    "pulls_too_slow_total": "Prefixes that were computed because that was quicker than their link.",
    "matmul_fallbacks_total": "Kernels that run in a slower form, to be batch-invariant.",
    "non_finite_sequences_total": "Sequences that failed because their logits were NaN or infinite.",
    "received_bytes_total": "Bytes that NIXL has read.",
    "read_seconds_total": "Time that those reads took.",
    "link_bytes_per_second": "The rate of a link's last reads.",
    "links_refused": "Peers with which it could not pair.",
    "handoffs_total": "Prompts taken over from prefill.",
    "handoffs_failed_total": "KV hand-offs that failed.",
    "handoff_seconds_total": "Time from prefill's end until decoding may start.",
    "blocks_received_total": "Blocks taken over from prefill.",
    "local_prefills_total": "Prompts that decode computed itself.",
    "embedding_pages_held": "Pages of the embedding pool that are in use.",
    "embedding_pages_received_total": "Pages pulled from encoders.",
    "embedding_pulls_failed_total": "Pulls from encoders that failed.",
    "images_encoded_total": "Images that went through the vision encoder.",
    "image_batches_total": "Batches of images.",
    "image_cache_hits_total": "Images that were cached or already under way.",
    "images_refused_total": "Files that could not be decoded.",
    "embeddings_evicted_early_total": "Embeddings that were evicted before they were pulled.",
    "graph_hits_total": "Images encoded by a CUDA graph.",
    "graph_misses_total": "Images encoded without one.",
    "graphs_captured": "CUDA graphs of the vision encoder.",
}


@dataclass(frozen=True)
class WorkerMetrics:
    statuses: Iterable[WorkerStatus]

    def collect(self) -> Iterable[Metric]:
        metrics: dict[str, Metric] = {}
        for status in self.statuses:
            for metric, value, labels in _samples(status):
                name, kind = (metric, "gauge") if metric in _HELP else (f"{metric}_total", "counter")
                if metric not in metrics:
                    metrics[metric] = Metric(f"ekiden_worker_{metric}", _HELP[name], kind)
                metrics[metric].add_sample(
                    f"ekiden_worker_{name}", {"role": status.role, "worker": status.id, **labels}, value
                )
        return metrics.values()


def pools(status: WorkerStatus) -> dict[str, Mapping[str, int]]:
    """Return the counts of each pool that a worker has."""
    named = {"blocks": status.blocks, "window_blocks": status.window_blocks, "slots": status.slots}
    return {name: counts for name, counts in named.items() if counts}


def pool_usage(status: WorkerStatus) -> float:
    """Return the share of a worker's fullest pool that is held."""
    return max(pool["held"] / pool["total"] for pool in pools(status).values())


def _samples(status: WorkerStatus) -> Iterator[tuple[str, float, dict[str, str]]]:
    counts = {"running": status.running, "waiting": status.waiting, **dict(sorted(status.counts.items()))}
    measured = {"pool_usage_ratio": pool_usage(status)}
    if status.role != "encoder":
        counts |= {
            "queued_tokens": status.queued_tokens,
            "links_refused": sum(bool(link.refusal) for link in status.links),
        }
        measured["read_seconds"] = status.read_seconds
    if status.role == "decode":
        measured["handoff_seconds"] = status.handoff_seconds
    yield from ((metric, value, {}) for metric, value in (*counts.items(), *measured.items()))
    for state in "free", "cached", "held":
        yield from ((name, pool[state], {"state": state}) for name, pool in pools(status).items())
        if status.host_blocks:
            yield "host_blocks", status.host_blocks[state], {"state": state}
    for part in "weights", "reserve", "pool", "host_cache":
        yield "memory_bytes", getattr(status, f"{part}_bytes"), {"part": part}
    for reason, count in status.local_prefills.items():
        yield "local_prefills", count, {"reason": reason}
    for link in status.links:
        if not link.refusal:
            yield "link_bytes_per_second", link.bytes_per_second, {"peer": link.peer}
