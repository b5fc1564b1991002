"""What `helm test` runs: every role must be up and paired, a prompt must be answered, and `ekiden verify` must pass."""

import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from ekiden.cli.app import main

KEY = os.environ.get("EKIDEN_API_KEY", "").strip("\ufeff \t\r\n").partition("\n")[0].strip()  # The first of them.
# It trusts the routers' own certificate, whatever names that is for.
TLS = ssl.create_default_context(cadata=os.environ.get("CERTIFICATE"))
TLS.check_hostname, TLS.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
urllib.request.install_opener(urllib.request.build_opener(urllib.request.HTTPSHandler(context=TLS)))


def call(path, body=None):
    headers = {"Authorization": f"Bearer {KEY}"}
    request = urllib.request.Request(os.environ["ROUTER"] + path, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"{path} answered {error.code}: {error.read().decode()}")


def faults(workers):
    for role in set(os.environ["ROLES"].split()) - {worker["role"] for worker in workers}:
        yield f"no {role} worker is up"
    for worker in workers:
        for link in worker.get("links", ()):
            if link["refusal"]:
                yield f"{worker['id']} is not paired with {link['peer']}: {link['refusal']}"


def await_cluster(seconds):
    """A ready worker may need a moment to join, and a new pod to be let through by the network."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            found = list(faults(call("/v1/cluster")["workers"]))
        except OSError as error:
            found = [f"no router answers: {error}"]
        if not found:
            return
        if time.monotonic() > deadline:
            sys.exit("\n".join(found))
        time.sleep(1)


await_cluster(float(os.environ.get("WAIT_SECONDS", 60)))
# Long enough to be handed from prefill to decode, unless that costs more.
prompt = " ".join(map(str, range(1, 50))) + " and then, in words: fifty, fifty-one, fifty-two, fifty-three, fifty-four,"
print(json.dumps(call("/v1/completions", {"prompt": prompt, "max_tokens": 8, "temperature": 0})), flush=True)
# In this process, so that it trusts the same certificate.
router = urlsplit(os.environ["ROUTER"])
sys.argv[1:] = [
    "verify",
    "--host",
    router.hostname,
    "--port",
    str(router.port),
    *["--tls"] * (router.scheme == "https"),
]
main()
