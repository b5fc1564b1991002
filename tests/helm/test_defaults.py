"""The chart is closed unless it is opened, and gives no secret away."""

import json

import pytest

from tests.helm.chart import CommandError
from tests.helm.node import environment

ROLES = "router", "prefill", "decode", "encoder"
GATEWAY = {"enabled": True, "parentRefs": [{"name": "public"}]}
OWN_SECRETS = {"apiKey": "a", "hfToken": "b", "clusterSecret": "c", "redis": {"password": "d"}}
SALT = {"checksumSalt": "0123456789abcdef"}


def checksums(objects):
    return {name: objects.pod(name)["metadata"]["annotations"] for name in objects.of("Deployment")}


@pytest.mark.parametrize(
    "opening",
    [
        {"ingress": {"enabled": True}},
        {"httpRoute": GATEWAY},
        {"grpcRoute": GATEWAY},
        {"service": {"type": "LoadBalancer"}},
        {"service": {"type": "NodePort"}},
        {"networkPolicy": {"enabled": False}},
        {"networkPolicy": {"from": [{"namespaceSelector": {}}]}},
        {"networkPolicy": {"from": [{"podSelector": {}}, {"ipBlock": {"cidr": "0.0.0.0/0"}}]}},
    ],
    ids=json.dumps,
)
def test_routers_are_exposed_only_with_a_key_or_anonymous(helm, opening):
    for no_key in {}, {"apiKey": []}:
        with pytest.raises(CommandError, match=f"{next(iter(opening))}.*apiKey.*anonymous: true"):
            helm.render(**opening, **no_key)
    for allowed in {"apiKey": "a"}, {"existingSecrets": {"apiKey": {"name": "a", "key": "b"}}}, {"anonymous": True}:
        assert "router" in helm.render(**opening, **allowed).of("Deployment")


@pytest.mark.parametrize(("values", "private"), [({}, True), ({"apiKey": "a"}, False), ({"anonymous": True}, False)])
def test_without_a_key_only_the_namespace_is_admitted(helm, values, private):
    policies = helm.render(**values).of("NetworkPolicy")
    for name in "router", "workers":
        peers = policies[name]["spec"]["ingress"][-1].get("from")
        if private:
            assert {"podSelector": {}} in (peers or [])
            assert all(peer.keys() == {"podSelector"} for peer in peers)
        else:
            assert peers is None


@pytest.mark.parametrize("keys", [["a,b", "c\n"], "a,b\r\nc\r\n"])
def test_several_keys_reach_the_router_and_anonymous_does_not_lift_them(helm, keys):
    variables = environment(helm.render(apiKey=keys, anonymous=True), "router")
    assert (variables["EKIDEN_API_KEY"].splitlines(), "EKIDEN_ANONYMOUS" in variables) == (["a,b", "c"], False)


@pytest.mark.parametrize("redis", [{}, {"password": "a"}, {"url": "redis://host"}, {"url": "redis://:a@host"}])
def test_the_cluster_secret_is_random_whatever_redis_is(helm, redis):
    def secret(**values):
        objects = helm.render(redis=redis, encoder={"replicas": 1}, **values)
        (shared,) = {environment(objects, role)["EKIDEN_CLUSTER_SECRET"] for role in ROLES}
        return shared

    assert secret() != (generated := secret())
    assert (len(generated), generated.isalnum()) == (32, True)
    assert secret(clusterSecret="given") == "given"


def test_no_guess_of_a_secret_can_be_tested_against_an_annotation(helm):
    real, right_guess = (checksums(helm.render(**OWN_SECRETS)) for _ in range(2))
    assert all(real[name] != right_guess[name] for name in real)


def test_with_a_salt_renderings_repeat_and_a_changed_secret_restarts_its_readers(helm):
    first = helm.render(**OWN_SECRETS, **SALT)
    assert helm.render(**OWN_SECRETS, **SALT) == first
    assert SALT["checksumSalt"] not in json.dumps(first)
    for changed, readers in ("apiKey", {"router"}), ("clusterSecret", {"router", "prefill", "decode"}):
        now = checksums(helm.render(**OWN_SECRETS | {changed: "new"}, **SALT))
        assert {name for name, before in checksums(first).items() if now[name] != before} == readers


def test_a_rolled_router_has_time_for_a_long_answer_and_a_worker_frees_its_gpu(helm):
    def seconds(objects, role):
        drain = int(environment(objects, role)["EKIDEN_DRAIN_SECONDS"])
        return drain, objects.pod(role)["spec"]["terminationGracePeriodSeconds"]

    objects = helm.render(prefill={"env": {"EKIDEN_DRAIN_SECONDS": 100}})
    assert [seconds(objects, role) for role in ROLES[:3]] == [(3590, 3600), (100, 3600), (20, 30)]


@pytest.mark.parametrize(
    "values",
    [{}, {"apiKey": "a", "tls": {"gateway": {"enabled": True}, "workers": {"enabled": True}}}, {"clusterSecret": "a"}],
    ids=json.dumps,
)
def test_helm_template_gives_the_same_manifests_each_time(helm, values):
    objects = helm.render(generateSecrets="auto", **values)
    assert helm.render(generateSecrets="auto", **values) == objects
    assert not any(checksums(objects).values()), "without a salt, guesses could be tested against them"
    (role,) = objects.of("Role").values()
    empty = {secret["metadata"]["name"] for secret in objects.of("Secret").values() if "data" not in secret}
    assert set(role["rules"][0]["resourceNames"]) == empty
    assert "ekiden-generated" in empty


def test_with_its_secrets_given_helm_template_needs_no_job(helm):
    assert helm.render(generateSecrets="auto", **OWN_SECRETS, **SALT) == helm.render(**OWN_SECRETS, **SALT)
