"""A worker's entry in `/v1/cluster`."""

from typing import Any

from ekiden.core.worker_metrics import pools
from ekiden.protos.internal_pb2 import WorkerStatus
from ekiden.router.gateways.http.reply import Json


def describe_worker(status: WorkerStatus) -> Json:
    plain = "id role host pid device transport tp max_model_len weights_bytes reserve_bytes pool_bytes"
    worker: dict[str, Any] = {
        name: getattr(status, name)
        for name in (
            *plain.split(),
            "embedding_pool_bytes",
            "host_cache_bytes",
            "running",
            "waiting",
            "draining",
            "reserved",
        )
    }
    worker |= {name: status.fingerprint[name] for name in ("weights", "numerics")}
    worker |= {name: dict(sorted(counts.items())) for name, counts in pools(status).items()}
    worker |= {"host_blocks": dict(sorted(status.host_blocks.items()))} if status.host_blocks else {}
    worker |= dict(sorted(status.counts.items()))
    if status.role == "decode":
        worker["handoff_seconds"] = status.handoff_seconds
        worker["local_prefills"] = sum(status.local_prefills.values())
        worker["local_prefill_reasons"] = dict(status.local_prefills)
    if status.role == "encoder":
        worker |= {"graph_budgets": list(status.graph_budgets), "graph_hit_rate": status.graph_hit_rate}
    else:
        worker["draft"] = status.draft
        worker["links"] = [
            {
                "peer": link.peer,
                "bytes_per_second": round(link.bytes_per_second),
                "refusal": link.refusal or None,
                "mapped": link.mapped,
            }
            for link in status.links
        ]
    return worker
