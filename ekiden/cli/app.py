"""The commands. Each imports what it needs when it runs, so that --help is quick and the router is free of torch."""

import json
import logging
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ekiden.cli.bench import bench
from ekiden.cli.chat import chat
from ekiden.cli.command_line import ModelCommand
from ekiden.cli.flags import (
    LOOPBACK,
    AdvertiseHost,
    DrainSeconds,
    Host,
    Json,
    MetricsPort,
    Model,
    NixlBackend,
    Redis,
    Revision,
    Workers,
    drop_service_links,
    flag,
    with_flag_groups,
)
from ekiden.cli.model_source import ModelSource
from ekiden.cli.plan import plan
from ekiden.cli.run_batch import BatchCommand, run_batch
from ekiden.cli.services import load_service
from ekiden.cli.status import status
from ekiden.cli.verify import verify
from ekiden.core.errors import EkidenError, StartupError
from ekiden.core.logs import logs_json, start_logging
from ekiden.core.settings import EngineSettings
from ekiden.core.signals import ROUTER_DRAIN_SECONDS, WORKER_DRAIN_SECONDS
from ekiden.core.threads import let_openmp_threads_sleep
from ekiden.router.options import RouterOptions

if TYPE_CHECKING:
    from ekiden.core.access import Access
    from ekiden.core.membership import Role

app = typer.Typer(
    help="An inference cluster that returns the same bits on every path.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("ekiden"))
        raise typer.Exit


@app.callback()
def _main_options(
    _: Annotated[
        bool, typer.Option("--version", "-v", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Declare the flags that come before a command."""


@app.command(cls=ModelCommand)
@with_flag_groups
def serve(
    settings: EngineSettings,
    gateway: dict[str, Any],
    access: "Access",
    log_as: Callable[[str], None],
    source: ModelSource,
    wanted: Workers,
    redis: Redis = "",
    drain_seconds: DrainSeconds = ROUTER_DRAIN_SECONDS,
    nixl_backend: NixlBackend = "ucx",
) -> None:
    """Run a whole cluster on this machine: a router, and workers of each role."""
    from ekiden.cli.supervisor import Child, exit_on_signals, stop, supervise

    log_as("serve")
    if redis:  # Without it, workers have no port.
        _check_worker_host(gateway["host"], access)
    options = RouterOptions(source.open(redis, access), redis, access, drain_seconds=drain_seconds, **gateway)
    roles = wanted.roles(options.checkpoint)
    exit_on_signals()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ekiden-")))
        children = [Child(role) for role in ("router", *roles)]
        # Without Redis, workers have no other router whose requests they could finish.
        stack.callback(stop, children, drain_seconds, drain_seconds if redis else 0)
        from ekiden.cli.launcher import assign_children, plan_launch

        launch = plan_launch(options.checkpoint, settings, roles)
        _shared_weights = assign_children(children[0], children[1:], launch, options, folder)
        supervise(children)


@app.command(cls=ModelCommand)
@with_flag_groups
def workers(
    settings: EngineSettings,
    access: "Access",
    log_as: Callable[[str], None],
    source: ModelSource,
    wanted: Workers,
    redis: Redis,
    host: Host = LOOPBACK,
    port: Annotated[int, flag("port", "The first worker's port. The others take the next.", min=1, max=65535)] = 9000,
    advertise_host: AdvertiseHost = None,
    metrics_port: MetricsPort = None,
    drain_seconds: DrainSeconds = WORKER_DRAIN_SECONDS,
    nixl_backend: NixlBackend = "ucx",
) -> None:
    """Run this machine's workers of every role, which register in Redis. It is `serve` without the router."""
    from ekiden.cli.supervisor import Child, exit_on_signals, stop, supervise
    from ekiden.core.rpc import listen

    log_as("workers")
    _check_worker_host(host, access, advertise_host)
    exit_on_signals()
    checkpoint = source.open(redis, access)
    roles = wanted.roles(checkpoint)
    ports = range(port, port + len(roles))
    with ExitStack() as stack:
        probes = stack.enter_context(listen(host, metrics_port, "--metrics-port")) if metrics_port else None
        for number in ports:
            listen(host, number, "--port").close()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ekiden-")))
        children = [Child(role) for role in roles]
        stack.callback(stop, children, 0, drain_seconds)
        from ekiden.cli.launcher import assign_workers, plan_launch
        from ekiden.cli.workers_monitor import WorkersMonitor
        from ekiden.worker.options import WorkerOptions

        common = partial(
            WorkerOptions, directory=redis, host=host, advertise_host=advertise_host, drain_seconds=drain_seconds,
            access=access,
        )  # fmt: skip
        launch = plan_launch(checkpoint, settings, roles)
        _shared_weights = assign_workers(children, launch, [partial(common, port=number) for number in ports], folder)
        if probes:
            WorkersMonitor(children, host, ports, access).start(probes)
        supervise(children)


@app.command(cls=ModelCommand)
@with_flag_groups
def router(
    gateway: dict[str, Any],
    access: "Access",
    log_as: Callable[[str], None],
    source: ModelSource,
    redis: Redis,
    drain_seconds: DrainSeconds = ROUTER_DRAIN_SECONDS,
) -> None:
    """Run a router, which finds its workers in Redis."""
    log_as("router")
    # Until it serves. A container's first process would ignore the signal, and outstay its long grace period.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    options = RouterOptions(source.open(redis, access), redis, access, drain_seconds=drain_seconds, **gateway)
    load_service("router")(options, lambda: None)


def _add_worker_command(role: "Role") -> None:
    @app.command(role, cls=ModelCommand, help=f"Run one {role} worker, which registers in Redis.")
    @with_flag_groups
    def worker(
        settings: EngineSettings,
        access: "Access",
        log_as: Callable[[str], None],
        source: ModelSource,
        redis: Redis,
        host: Host = LOOPBACK,
        port: Annotated[int, flag("port", "The port for routers and peers. 0 is any free one.", min=0, max=65535)] = 0,
        advertise_host: AdvertiseHost = None,
        metrics_port: MetricsPort = None,
        tp_hosts: Annotated[int, flag("tp-hosts", "Hosts over which the --tp ranks are split.", min=1)] = 1,
        tp_host_index: Annotated[int, flag("tp-host-index", "This host's place among them, from 0.", min=0)] = 0,
        tp_leader: Annotated[
            str, flag("tp-leader", "HOST:PORT on host 0, where the ranks meet. There, :PORT will do.")
        ] = "",
        drain_seconds: DrainSeconds = WORKER_DRAIN_SECONDS,
        nixl_backend: NixlBackend = "ucx",
    ) -> None:
        from ekiden.core.membership import open_membership
        from ekiden.core.rpc import listen

        log_as(role)
        if not tp_host_index:
            _check_worker_host(host, access, advertise_host)
        open_membership(redis, access)
        with listen(host, port, "--port"):
            listen(host, metrics_port or 0, "--metrics-port").close()
        run = load_service(role)
        from ekiden.cli.tp_hosts import parse_topology, run_other_host
        from ekiden.cli.worker_layout import lay_out, log_memory
        from ekiden.worker.options import WorkerOptions

        settings = settings.for_role(role)
        topology = parse_topology(settings.tp, tp_hosts, tp_host_index, tp_leader, access.secret, host)
        checkpoint = source.open(redis, access)
        if tp_host_index:
            run_other_host(checkpoint, settings, topology, tp_host_index, host)
        placed = lay_out(checkpoint, settings, [role])
        log_memory(placed)
        options = WorkerOptions(
            checkpoint,
            placed[0].plan,
            redis,
            host,
            port,
            advertise_host,
            metrics_port,
            topology=topology,
            drain_seconds=drain_seconds,
            access=access,
        )
        run(options, lambda: None)


_add_worker_command("prefill")
_add_worker_command("decode")
_add_worker_command("encoder")


app.command(cls=ModelCommand)(plan)


@app.command(cls=ModelCommand)
def quantize(
    model: Model,
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    weight_format: Annotated[
        str, flag("format", "fp8 with a scale for each row, or nvfp4, which can spoil a small model.")
    ] = "fp8",
    device: Annotated[str, flag("device", "cpu, cuda or cuda:N. A GPU writes the same files, sooner.")] = "cpu",
    revision: Revision = None,
) -> None:
    """Write a model with its layers' weights rounded to 8 or 4 bits, in the layout of compressed-tensors."""
    from ekiden.core.checkpoint import Checkpoint
    from ekiden.core.settings import EngineSettings
    from ekiden.engine.devices import choose_device, device_memory
    from ekiden.models.quantize import quantize_checkpoint

    start_logging("quantize")
    device_memory(chosen := choose_device(EngineSettings(device).device))  # Refuses one that is not there.
    quantize_checkpoint(Checkpoint(model, revision=revision), out.expanduser(), weight_format.lower(), chosen)


app.command()(bench)
app.command()(chat)
app.command(cls=BatchCommand)(run_batch)
app.command()(status)
app.command()(verify)


@app.command()
def doctor(redis: Redis = "", as_json: Json = False, nixl_backend: NixlBackend = "ucx") -> None:
    """Check this machine's GPUs, RDMA, GPUDirect, limits and Redis, and measure a transfer between two processes."""
    from ekiden.cli.doctor import examine

    findings = []
    for finding in examine(redis):
        findings.append(finding)
        if not as_json:
            print(f"{finding.state:8}{finding.subject:17}{finding.found}", flush=True)
            print(end=finding.remedy and f"{'':25}{finding.remedy}\n")
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    raise typer.Exit(any(finding.state == "failed" for finding in findings))


def _check_worker_host(host: str, access: "Access", advertise_host: str | None = None) -> None:
    """Refuse, before the model loads, an address on which a worker would be open to strangers."""
    from ekiden.core.network import find_interface
    from ekiden.core.rpc import is_loopback, listen

    if not (access.secret or access.identity or is_loopback(host)):
        raise StartupError(
            f"--host is {host!r}, where any machine could call a worker. Give every service the same "
            "--cluster-secret, such as one from `openssl rand -hex 32`"
        )
    listen(host, 0, "--port").close()  # An address that is not this machine's has a plainer error here.
    find_interface(host, advertise_host)


def main() -> None:
    drop_service_links()
    let_openmp_threads_sleep()
    try:
        app(prog_name="ekiden")
    except EkidenError as error:
        if not logs_json():
            sys.exit(f"ekiden: {error}")
        start_logging("ekiden")
        logging.getLogger(__name__).critical("%s", error)
        sys.exit(1)
