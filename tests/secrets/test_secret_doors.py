"""E2B's secrets and rules, Vercel's transforms and the Agents SDK provider, by the real SDKs."""

import base64
import json

import pytest
from e2b import ALL_TRAFFIC, Sandbox, Secret
from e2b.exceptions import SandboxException, SecretException, SecretNotFoundException
from vercel.sandbox import (
    NetworkPolicy,
    NetworkPolicyKeyValueMatcher,
    NetworkPolicyMatcher,
    NetworkPolicyRequestMatcher,
    NetworkPolicyResponse,
    NetworkPolicyRule,
    NetworkPolicyTransform,
)

import sandbank
from sandbank.openai_agents import SandbankSandboxClient
from support import provider
from support.e2b import E2b
from support.keyed import BEARER, OTHER, SITE, holders
from support.vercel import Project, sh


def setting(**headers):
    return [{"transform": {"headers": headers}}]


@pytest.fixture
def sent(site):
    """The headers that the site gets from a request of one of E2B's sandboxes."""

    def sent(sbx, options="", url=SITE):
        sbx.commands.run(f"curl -fsS {options} {url}/echo")
        return site.last_headers()

    return sent


def test_e2bs_secrets_are_a_tenants_own_and_write_only(site, start_server):
    server = site.start_sandbank(start_server, env={"SANDBANK_LOG": "debug"})
    with E2b(server.tenant("ann")).in_this_process():
        made = Secret.create("Token", site.key, metadata={"team": "a"})
        assert (made.name, made.version, made.metadata) == ("token", 1, {"team": "a"})
        assert Secret.fill(made) == Secret.fill("token")
        with pytest.raises(SecretException, match="already"):
            Secret.create("TOKEN", "another")
        for name, value in [("sec_a", "hush"), ("a}", "hush"), ("a", "hush\nhush")]:
            with pytest.raises(SecretException, match=r"name is|line break") as refusal:
                Secret.create(name, value)
            assert "hush" not in str(refusal.value)
        updated = Secret.update(made.secret_id, site.key)
        assert (updated.version, updated.metadata) == (2, {"team": "a"})
        assert Secret.get_info("token", include_placeholder=False).placeholder is None
        Secret.create("second", "value")
        pages = Secret.list(limit=1)
        names = {one.name for _ in range(2) for one in pages.next_items()}
        assert names == {"token", "second"} and not pages.has_next
        assert Secret.destroy("second") and not Secret.destroy("second")
    with E2b(server).in_this_process():
        assert not Secret.exists(made.secret_id) and Secret.list().next_items() == []
        with pytest.raises(SecretNotFoundException):
            Secret.update("token", "stolen")
    server.kill()
    assert holders(server.log.parent, site.key) == []

    again = site.start_sandbank(start_server, data_dir=server.data_dir)
    with E2b(again.tenant("ann")).in_this_process():
        assert Secret.get_info("token").version == 2
    assert again.call("DELETE", "/api/v1/tenants/ann").status == 200
    with E2b(again.tenant("ann")).in_this_process():
        assert not Secret.exists("token")


def test_e2bs_rules_follow_their_secret(make_sbx, server, site, sent):
    Secret.create("followed", site.key)
    bearer = f"Bearer {Secret.fill('Followed')}"
    rules = {
        "site.test": setting(Authorization=bearer, first="1") + setting(FIRST="2"),
        "*.test": setting(**{"x-api-key": "written-in-the-rule"}),
    }
    network = {"rules": rules, "allow_out": lambda it: list(it.rules), "deny_out": [ALL_TRAFFIC]}
    sbx = make_sbx(network=network)
    got = sent(sbx, "-H 'Authorization: own'")
    assert (got["authorization"], got["first"]) == (f"Bearer {site.key}", "2")
    assert "x-api-key" not in got
    assert sent(sbx, url=OTHER)["x-api-key"] == "written-in-the-rule"
    echoed = sbx.commands.run(f"curl -fsS {SITE}/echo {OTHER}/echo").stdout
    assert "Bearer ${e2b.secrets.followed}" in echoed and "written" not in echoed
    shown = sbx.get_info().network["rules"]
    assert shown["site.test"][0]["transform"]["headers"]["Authorization"] == bearer
    assert "written" not in json.dumps(shown)
    assert holders(server.data_dir, "written-in-the-rule") == []

    [fork] = sbx.fork()
    with fork:
        Secret.update("followed", "second-value")
        assert [sent(one)["authorization"] for one in [sbx, fork]] == ["Bearer second-value"] * 2
    with E2b(server.tenant("other")).in_this_process(), Sandbox.create(network=network) as other:
        assert "authorization" not in sent(other)
    Secret.destroy("followed")
    assert "authorization" not in sent(sbx)
    sbx.update_network({"rules": {"site.test": setting(later="yes")}})
    assert sent(sbx).keys() & {"later", "first"} == {"later"}
    sbx.update_network({})
    assert "later" not in sent(sbx, "-k") and "rules" not in sbx.get_info().network


def test_a_rules_values_are_hidden_unless_their_header_is_harmless(make_sbx, site):
    login = base64.b64encode(b"me:hush-password").decode()
    hidden = {"X-Team": "hush-team", "Cookie": "a=hush-cookie; b=1", "X-Via": "Bearer hush-token"}
    plain = {"Accept": "application/json", "anthropic-version": "2023-06-01"}
    headers = setting(**hidden, **plain, Authorization=f"Basic {login}")
    sbx = make_sbx(network={"rules": {"site.test": headers, "other.test": setting(a="b")}})
    parts = "hush-password hush-team hush-cookie hush-token"
    get = f"curl -fsS -H 'x-parts: {parts}'"
    echoed = sbx.commands.run(f"{get} {SITE}/echo").stdout
    assert site.last_headers()["x-team"] == "hush-team"
    assert "hush" not in echoed and login not in echoed
    assert all(value in echoed for value in plain.values())
    # This host was never sent them, so its replies are left alone.
    assert parts in sbx.commands.run(f"{get} {OTHER}/echo").stdout
    sbx.commands.run(f"curl -fsS -H 'x-stars: *********' {SITE}/echo")
    assert site.last_headers()["x-stars"] == "*********"


def test_a_randomized_placeholder_works_only_for_a_request_that_has_it(make_sbx, site, sent):
    placeholder = Secret.fill(Secret.create("random", site.key, randomized_placeholder=True))
    headers = setting(Authorization=f"Bearer {placeholder}", by_name=Secret.fill("random"))
    sbx = make_sbx(network={"rules": {"site.test": headers}}, envs={"API_KEY": placeholder})
    got = sent(sbx, BEARER)
    assert got["authorization"] == f"Bearer {site.key}" and "by_name" not in got
    assert "authorization" not in sent(sbx, "-H 'Authorization: Bearer guess'")
    assert placeholder not in str(sbx.get_info().network)


def test_e2bs_sdk_for_javascript(e2b, site):
    script = f"""
        import {{ Sandbox, Secret }} from "e2b";
        await Secret.create("from-js", "{site.key}");
        const headers = {{ Authorization: `Bearer ${{Secret.fill("from-js")}}` }};
        const rules = {{ "site.test": [{{ transform: {{ headers }} }}] }};
        const sbx = await Sandbox.create({{ network: {{ rules }} }});
        console.log((await sbx.commands.run("curl -fsS {SITE}/hello")).stdout);
        await sbx.kill();
    """
    assert e2b.javascript(script) == "hello\n"


def test_bad_rules_of_e2bs_are_refused_by_name(e2b):
    for rules, expected in [
        ({"11.0.0.0/8": setting(a="hush")}, "11.0.0.0/8"),
        ({"site.test": setting(a="hush\r\nb: c")}, "network.rules"),
        ({"site.test": setting(a="${e2b.identity.tokens.aws}")}, "iam tokens"),
    ]:
        with pytest.raises(SandboxException, match=expected) as refusal:
            Sandbox.create(network={"rules": rules})
        assert "hush" not in str(refusal.value)


def transform(match=None, **headers):
    return NetworkPolicyRule(transform=[NetworkPolicyTransform(headers=headers)], match=match)


def test_vercels_transforms(server, site):
    def sent(box, path="/echo", options=""):
        sh(box, f"curl -sS {options} '{SITE}{path}'")
        return site.last_headers().get("authorization")

    def only(value):
        return NetworkPolicy.custom({"site.test": [transform(authorization=value)]})

    text, pair = NetworkPolicyMatcher, NetworkPolicyKeyValueMatcher
    narrow = NetworkPolicyRequestMatcher(
        path=text.starts_with("/echo/v1"),
        method=["GET"],
        query=[pair(text.exact("page"), text.regex("^[0-9]+$"))],
        headers=[pair(text.exact("x-side"))],
    )
    bearer = f"Bearer {site.key}"
    rules = [transform(narrow, authorization="narrow"), transform(authorization=bearer)]
    with Project(server).tidy_client() as client:
        box = client.create_sandbox(network_policy=NetworkPolicy.custom({"site.test": rules}))
        assert sent(box, "/echo/v1?page=2", "-H 'x-side: a'") == "narrow"
        assert sent(box, "/echo/v1?page=2") == sent(box, "/echo/v1?page=x", "-H x-side:a") == bearer
        assert site.key not in sh(box, f"env; curl -fsS {SITE}/echo") + str(box.network_policy)
        first, _ = box.network_policy.injection_rules
        assert (first.domain, first.header_names) == ("site.test", ("authorization",))
        assert first.match_dimensions == ("path", "method", "query", "headers")
        assert holders(server.data_dir, site.key) == []

        box.session().update_network_policy(only("of the session"))
        assert sent(box) == "of the session"
        assert sent(client.fork_sandbox(source_sandbox=box.name)) == bearer
        box.stop()
        assert sent(box) == bearer
        box.update(network_policy=only("for all"))
        assert sent(box) == "for all"
        box.update(network_policy=NetworkPolicy.allow_all())
        assert sent(box, options="-k") is None

        for named, rule in {
            "response": NetworkPolicyRule(response=NetworkPolicyResponse(403)),
            "networkPolicy": transform(NetworkPolicyRequestMatcher(path=text.regex("(")), a="b"),
        }.items():
            with pytest.raises(Exception, match=named):
                box.update(network_policy=NetworkPolicy.custom({"site.test": [rule]}))


async def test_the_providers_saved_state_has_no_secret(server, site):
    client = SandbankSandboxClient(secrets=site.secrets, **server.access)
    session = await provider.started(client)
    assert await provider.sh(session, f"curl -fsS {BEARER} {SITE}/hello") == "hello"
    assert site.key not in json.dumps(client.serialize_session_state(session.state))
    newer = {"API_KEY": sandbank.Secret("second-value", hosts=["site.test"])}
    client = SandbankSandboxClient(secrets=newer, **server.access)
    again = await provider.resumed(client, session)
    await provider.sh(again, f"curl -fsS {BEARER} {SITE}/echo")
    assert site.last_headers()["authorization"] == "Bearer second-value"
    await provider.end(client, again)
