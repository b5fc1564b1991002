"""What the chart's Job runs: it fills each of the release's empty Secrets, and leaves those that have data."""

import base64
import json
import os
import secrets
import ssl
import subprocess
import tempfile
import urllib.request
from functools import partial
from pathlib import Path

ACCOUNT = Path(os.environ["ACCOUNT"])
HOST, PORT = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
SERVER = f"https://[{HOST}]:{PORT}" if ":" in HOST else f"https://{HOST}:{PORT}"


def call(name, patch=None):
    request = urllib.request.Request(
        f"{SERVER}/api/v1/namespaces/{(ACCOUNT / 'namespace').read_text()}/secrets/{name}",
        patch and json.dumps(patch).encode(),
        {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}", "Content-Type": "application/merge-patch+json"},
        method="PATCH" if patch else "GET",
    )
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    with urllib.request.urlopen(request, timeout=60, context=trust) as reply:
        return json.load(reply)


def fill(name, make):
    if (secret := call(name)).get("data"):
        print(f"{name} is kept")
        return
    data = {key: base64.b64encode(text.encode()).decode() for key, text in make().items()}
    # With the version, the patch fails if another Job has filled it meanwhile.
    call(name, {"metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]}, "data": data})
    print(f"{name} is filled")


def passwords():
    password = secrets.token_hex(16)
    url = f"redis://:{password}@{os.environ['REDIS']}"
    return {"clusterSecret": secrets.token_hex(16), "redisPassword": password, "redisUrl": url}


def certificate(names):
    """One for these names and for loopback, from an authority whose key is then thrown away."""
    subjects = ",".join([*(f"DNS:{name}" for name in names), "IP:127.0.0.1", "IP:::1"])
    new = "openssl req -x509 -newkey rsa:2048 -nodes -days 3650"
    with tempfile.TemporaryDirectory() as folder:
        for arguments in (
            "-subj /CN=Ekiden-authority -keyout ca.key -out ca.crt -addext keyUsage=critical,keyCertSign",
            "-subj /CN=Ekiden -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key "
            f"-addext basicConstraints=CA:FALSE -addext subjectAltName={subjects}",
        ):
            subprocess.run(f"{new} {arguments}".split(), cwd=folder, check=True)
        return {name: Path(folder, name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")}


if "PASSWORDS" in os.environ:
    fill(os.environ["PASSWORDS"], passwords)
for name, names in json.loads(os.environ["CERTIFICATES"]).items():
    fill(name, partial(certificate, names))
