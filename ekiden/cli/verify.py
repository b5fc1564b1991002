"""The `verify` command. The router makes the checks, and this prints them."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

from ekiden.cli.credentials import read_secret
from ekiden.cli.flags import LOOPBACK, ApiKey, Host, Json, Port, Tls, flag
from ekiden.cli.remote import Remote
from ekiden.core.errors import EkidenError
from ekiden.router.verify.order import BOUNDS, ROUTE, Order, key_socket, sign

_SILENT_SECONDS = 60  # The router sends an empty line well within this.
_KEY_SECONDS = 10
Finding = dict[str, Any]


def _bounded(name: str, help: str) -> Any:
    least, most = BOUNDS[name]
    return flag(name.replace("_", "-"), help, min=least, max=most)


def verify(
    host: Host = LOOPBACK,
    port: Port = 8000,
    tls: Tls = False,
    api_key: ApiKey = None,
    cluster_secret: Annotated[
        str | None, flag("cluster-secret", "The cluster's, if it was given one. It is not sent.", callback=read_secret)
    ] = None,
    workers: Annotated[list[str] | None, flag("worker", "Check only the paths among these ids. Repeat it.")] = None,
    seed: Annotated[int, _bounded("seed", "Of the prompts, and of the choice of links.")] = Order.seed,
    prompt_tokens: Annotated[int, _bounded("prompt_tokens", "Of the longest prompt.")] = Order.prompt_tokens,
    load: Annotated[int, _bounded("load", "Requests at once, in the checks under load.")] = Order.load,
    max_links: Annotated[int, _bounded("max_links", "Links to check. Every worker is in some.")] = Order.max_links,
    timeout: Annotated[int, _bounded("timeout", "Seconds that one check may take.")] = Order.timeout,
    as_json: Json = False,
) -> None:
    """Send seeded requests by every path of a running cluster, compare their bits, and show each link's rate."""
    order = Order(tuple(workers or ()), seed, prompt_tokens, load, max_links, timeout)
    started, found = time.monotonic(), dict[str, list[Finding]](plan=[], tie=[], check=[], link=[], end=[])
    for kind, finding in _findings(Remote(host, port, tls, api_key), cluster_secret, order):
        found[kind].append(finding)
        if not as_json and (line := _describe(kind, finding)):
            print(line, flush=True)
    stopped = found["end"][0]["stopped"] if found["end"] else "the router's reply broke off"
    ties = [tie["path"] for tie in found["tie"]]
    failure = _describe_failure(found["check"], ties, stopped)
    if as_json:
        report = {
            "passed": not failure,
            "stopped": stopped,
            "ties": ties,
            "checks": found["check"],
            "links": found["link"],
        }
        print(json.dumps(report | {"plan": next(iter(found["plan"]), None)}, indent=2))
    if failure:
        raise EkidenError(failure)
    if not as_json:
        paths, seconds = len({check["path"] for check in found["check"]}), time.monotonic() - started
        print(
            f"The same bits in all {len(found['check'])} checks of {paths} path{'s' * (paths > 1)}, in {seconds:.0f} s."
        )


def _findings(remote: Remote, secret: str | None, order: Order) -> Iterator[tuple[str, Finding]]:
    offer, text = remote.get(ROUTE), json.dumps(asdict(order))
    key = _read_key(offer["key_socket"]) if offer["key_socket"] else secret
    if not key:
        raise EkidenError("verifying names workers, so it needs the cluster's secret: set EKIDEN_CLUSTER_SECRET")
    body = {"challenge": offer["challenge"], "order": text, "proof": sign(key, offer["challenge"], text)}
    with remote.open(ROUTE, body, _SILENT_SECONDS) as reply:
        for line in filter(bytes.strip, reply):
            yield from json.loads(line).items()


def _read_key(name: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_KEY_SECONDS)
        connection.connect(key_socket(name))
        if key := connection.recv(256, socket.MSG_WAITALL):
            return key.decode()
    raise EkidenError(
        "this router was given no --cluster-secret, so only its own user can verify it, on its own machine"
    )


def _describe(kind: str, finding: Finding) -> str:
    match kind:
        case "plan" if finding["links_checked"] < finding["links"]:
            return "Checking {links_checked} of {links} links. Another --seed takes others.".format(**finding)
        case "check":
            load = "alone" if finding["requests"] == 1 else f"{finding['requests']} at once"
            line = f"{finding['outcome']:9}{finding['path']:54} {finding['cache']}, {load}"
            return f"{line}: {finding['detail']}" if finding["detail"] else line
        case "link":
            rate = f"{finding['bytes_per_second'] / 1e9:.3g} GB/s{', by CUDA IPC' * finding['mapped']}"
            ends = f"{finding['source']} -> {finding['target']}"
            return f"{'link':9}{ends:54} {finding['refusal'] or (rate if finding['bytes_per_second'] else 'not read')}"
    return ""


def _describe_failure(checks: list[Finding], ties: list[str], stopped: str | None) -> str:
    """Name the paths that did not pass, or return nothing if all did."""
    lines = [f"the run stopped, as {stopped}"] if stopped else []
    for outcome, verb in ("differs", "other bits by"), ("failed", "a failure of"), ("skipped", "no check of"):
        lines += dict.fromkeys(f"{verb} {check['path']}" for check in checks if check["outcome"] == outcome)
    faulty = {check["path"]: set(check["workers"]) for check in checks if check["outcome"] in ("differs", "failed")}
    lines += (f"no answer has a majority, so the fault may instead be with {path}" for path in ties)
    if len(faulty) > 1 and not ties and (common := set.intersection(*faulty.values())):
        lines.append(f"all that differ or fail go through {' and '.join(sorted(common))}")
    return "\n  ".join(["the cluster did not pass:", *lines]) if lines else ""
