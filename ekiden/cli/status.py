"""The `status` command."""

import json
import time
from contextlib import suppress
from typing import Annotated, Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ekiden.cli.flags import LOOPBACK, ApiKey, Host, Json, Port, Tls, flag
from ekiden.cli.remote import Remote
from ekiden.core.errors import EkidenError

_WATCH_SECONDS = 1


def status(
    host: Host = LOOPBACK,
    port: Port = 8000,
    tls: Tls = False,
    api_key: ApiKey = None,
    as_json: Json = False,
    watch: Annotated[bool, flag("watch", "Ask again every second, until Ctrl-C.")] = False,
) -> None:
    """Show the workers of the router at this host and port."""
    remote = Remote(host, port, tls, api_key)
    cluster = remote.get("/v1/cluster")
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(remote, as_json)
    elif as_json:
        print(json.dumps(cluster, indent=2))
    else:
        Console().print(cluster_table(cluster["workers"]))


def _watch(remote: Remote, as_json: bool) -> None:
    """Show the workers every second. It outlasts a restart of the router. Only a terminal is drawn over."""
    console = Console()
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as screen:
        while True:
            try:
                view: Table | Text = cluster_table((cluster := remote.get("/v1/cluster"))["workers"])
            except EkidenError as error:
                cluster, view = {"error": str(error)}, Text(str(error), "red")
            if as_json:
                print(json.dumps(cluster), flush=True)
            elif console.is_terminal:
                screen.update(view, refresh=True)
            else:
                console.print(view)
            time.sleep(_WATCH_SECONDS)


def cluster_table(workers: list[dict[str, Any]]) -> Table:
    headings = [
        "worker",
        "weights",
        "device",
        "blocks\nheld/all",
        "running",
        "waiting",
        "hand-\noffs",
        "local\nprefills",
    ]
    keys = ["running", "waiting", "handoffs", "local_prefills"]
    if any(worker["role"] == "encoder" for worker in workers):
        headings.append("images")
        keys.append("images_encoded")
    caption = None if workers else "No worker has joined."
    table = Table(*headings, box=None, padding=(0, 1, 0, 0), pad_edge=False, caption=caption)
    table.columns[0].no_wrap = True  # A narrow terminal must not cut the ids, by which logs and metrics name workers.
    for column in table.columns[1:]:
        column.overflow = "fold"
    for worker in workers:
        blocks = "{held}/{total}".format(**worker["blocks"])
        figures = (worker.get(key, "") for key in keys)
        cells = (
            " ".join([worker["id"], *filter(worker.get, ("draining", "reserved"))]),
            worker["weights"][:8],
            worker["device"],
            blocks,
            *figures,
        )
        table.add_row(*(Text(str(cell)) for cell in cells))
    return table
