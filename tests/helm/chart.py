"""Helm, pointed at the chart and at no cluster but a test's own."""

import json
import os
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
ENVOY_GATEWAY = "gateway.envoyproxy.io/v1alpha1/BackendTrafficPolicy"
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}


class CommandError(Exception):
    pass


def run(*command, stdin=None, env=None, cwd=None):
    done = subprocess.run(list(map(str, command)), input=stdin, env=env, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise CommandError(done.stdout + done.stderr)
    return done.stdout


class Objects(list):
    def of(self, kind):
        """By component."""
        return {one["metadata"]["labels"]["app.kubernetes.io/component"]: one for one in self if one["kind"] == kind}

    def templates(self):
        """The template of each kind of pod that runs until it is stopped, by component."""
        found = [one["spec"]["template"] for one in self if one["kind"] in ("Deployment", "StatefulSet")]
        for one in self.of("LeaderWorkerSet").values():
            found += map(one["spec"]["leaderWorkerTemplate"].get, ("leaderTemplate", "workerTemplate"))
        return {one["metadata"]["labels"]["app.kubernetes.io/component"]: one for one in found}

    def pod(self, component):
        jobs = {name: job["spec"]["template"] for name, job in self.of("Job").items()}
        return (self.of("Pod") | jobs | self.templates())[component]

    def container(self, component):
        (container,) = self.pod(component)["spec"]["containers"]
        return container


class Helm:
    def __init__(self, program, home):
        self._program, self.kubeconfig = program, home / "kubeconfig"
        self.kubeconfig.touch(0o600)
        self.env = {"HOME": str(home), "PATH": os.environ["PATH"]}

    def __call__(self, *arguments, values=None):
        given = ("--values", "-") if values else ()
        stdin = json.dumps(values, ensure_ascii=False)
        return run(self._program, "--kubeconfig", self.kubeconfig, *arguments, *given, stdin=stdin, env=self.env)

    def render(self, *flags, release="ekiden", **values):
        """What `helm install` would make. With generateSecrets="auto", it is what `helm template` makes."""
        defaults = {"generateSecrets": "helm"} | ({} if "-f" in flags else {"model": "org/model"})
        text = self("template", release, CHART, *flags, values=defaults | values)
        return Objects(filter(None, yaml.load_all(text, yaml.CSafeLoader)))


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(term["key"]) in term["values"] for term in selector.get("matchExpressions", ())
    )
