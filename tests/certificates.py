"""Certificates for loopback, from an authority of the test's own."""

import subprocess


def write_certificates(openssl, folder):
    """ca.crt, tls.crt and tls.key, as in a Kubernetes TLS Secret. The certificate serves servers and clients."""

    def issue(name, *flags):
        kind = "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-days", "2"
        files = "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"
        subprocess.run([openssl, "req", *kind, *files, *flags], cwd=folder, check=True, capture_output=True)

    folder.mkdir(parents=True, exist_ok=True)
    issue("ca", "-addext", "keyUsage=keyCertSign")
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:ekiden-worker"
    issue("tls", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", names, "-addext", "basicConstraints=CA:FALSE")
    return folder
