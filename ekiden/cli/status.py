"""A running cluster's workers, as a table."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Any

from rich.table import Table
from rich.text import Text

from ekiden.core.errors import EkidenError


def fetch_cluster(url: str, api_key: str | None) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{url}/v1/cluster", headers=headers), timeout=10) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        hint = ": give the right --api-key" if error.code == 401 else ""
        raise EkidenError(f"{url} answered {error.code}{hint}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise EkidenError(f"no router answers at {url}: {getattr(error, 'reason', type(error).__name__)}") from None


def cluster_table(workers: list[dict[str, Any]]) -> Table:
    headings = ["worker", "device", "blocks\nheld/all", "running", "waiting", "hand-\noffs", "local\nprefills"]
    keys = ["running", "waiting", "handoffs", "local_prefills"]
    if any(worker["role"] == "encoder" for worker in workers):
        headings.append("images")
        keys.append("images_encoded")
    table = Table(*headings, box=None, caption=None if workers else "No worker has joined.")
    for worker in workers:
        blocks = "{held}/{total}".format(**worker["blocks"])
        figures = (worker.get(key, "") for key in keys)
        cells = worker["id"], worker["device"], blocks, *figures
        table.add_row(*(Text(str(cell)) for cell in cells))
    return table
