"""Who gets stacks, incidents and bundles."""

import re
import socket

import pytest
from fastapi.testclient import TestClient

from stallscope import settings
from stallscope.cli import serving
from stallscope.model.errors import InputError
from stallscope_exporters.api import Access, create_app
from tests.support.namespaces import NEEDS_ROOT, Namespace, SidecarOnNode
from tests.support.sidecars import SteppedSidecar

OPEN = ("/health", "/health/vllm", "/ready", "/metrics")
PRIVATE = ("/", "/diagnose", "/incidents", "/incidents/x", "/incidents/x/bundle", "/peer/snapshot")


@pytest.fixture
def codes(a_job):
    sidecar = SteppedSidecar(a_job(tp=2).warm())
    sidecar.step()

    def codes(access, routes, **headers):
        http = TestClient(create_app(sidecar, access), "http://localhost")
        return {http.get(route, headers=headers).status_code for route in routes}

    return codes


@pytest.mark.parametrize("authorization", ["", "Bearer ", "Bearer None"])
def test_beyond_loopback_only_metrics_and_health_answer_without_a_token(codes, authorization):
    assert codes(Access(is_on_loopback=False), OPEN) == {200}
    assert codes(Access(is_on_loopback=False), PRIVATE, Authorization=authorization) == {401}


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example:9828", "127.0.0.1.other.example", "", "["])
def test_on_loopback_a_foreign_host_gets_no_private_route(codes, host):
    assert codes(Access(), PRIVATE, Host=host) == {403}
    assert codes(Access(), OPEN, Host=host) == {200}
    assert codes(Access("sesame"), ["/diagnose"], Host=host, Authorization="Bearer sesame") == {200}


@pytest.mark.parametrize("host", ["localhost", "LocalHost:1", "127.0.0.1:9828", "[::1]:9828", "proxy.example:443"])
def test_on_loopback_its_own_names_need_no_token(codes, host):
    assert codes(Access(own_names=["proxy.example"]), ["/", "/diagnose"], Host=host) == {200}


def test_a_token_that_is_made_lasts_and_is_private(tmp_path):
    first, second = (settings.load(make_token=True, state_dir=tmp_path) for _ in range(2))

    assert re.fullmatch("[0-9a-f]{32}", first.token)
    assert second.token == first.token
    assert [(file.name, file.stat().st_mode & 0o777) for file in tmp_path.iterdir()] == [("token", 0o600)]
    assert first.token not in repr(first)


def test_a_token_that_was_given_wins_and_is_not_for_the_log(tmp_path):
    given = settings.load(make_token=True, token="sesame", state_dir=tmp_path)

    assert (given.token, given.make_token) == ("sesame", False)


def test_an_empty_token_file_does_not_open_the_routes(tmp_path):
    (tmp_path / "token").touch()

    with pytest.raises(InputError, match="contains no usable token"):
        settings.load(make_token=True, state_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.thorough
@NEEDS_ROOT
def test_a_real_sidecar_beyond_loopback_is_closed_until_it_has_a_token(tmp_path):
    with Namespace(tmp_path / "node.log", "--net") as node:
        node.run("ip link set lo up; ip addr add 10.0.2.1/32 dev lo")
        with SidecarOnNode(node, tmp_path / "without", host="10.0.2.1") as sidecar:
            assert [sidecar.get(route).status_code for route in ("/metrics", "/diagnose")] == [200, 401]
        with SidecarOnNode(node, tmp_path / "made", host="10.0.2.1", make_token="on") as sidecar:
            assert sidecar.get("/diagnose").status_code == 401
            [token] = re.findall(f"{sidecar.url}/#token=(.+)", sidecar.log)
            sidecar._headers = {"Authorization": f"Bearer {token}"}
            assert sidecar.get("/diagnose").status_code == 200


@pytest.mark.parametrize(("has_ipv6", "address"), [(True, "::"), (False, "0.0.0.0")])
def test_the_ipv6_wildcard_also_takes_ipv4(monkeypatch, has_ipv6, address):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    monkeypatch.setattr(socket, "create_server", lambda bound, **options: (bound[0], "dualstack_ipv6" in options))

    assert serving.listen(settings.load(host="::")) == (address, has_ipv6)
