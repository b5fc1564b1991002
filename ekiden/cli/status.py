"""A running cluster's workers, as a table."""

from typing import Any

from rich.table import Table
from rich.text import Text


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
