"""The chart, the component and the recipes, on a real API server with Pod Security.

The tests marked `thorough` need other projects' charts and CRDs. STALLSCOPE_TEST_STACKS names a folder with checkouts
of production-stack, llm-d-modelservice, kserve, lws, kuberay and prometheus-operator.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from tests.deploy.api_server import ApiServer
from tests.support.processes import ROOT, output, until

pytestmark = [pytest.mark.slow, *(pytest.mark.needs(each) for each in ("kube-apiserver", "helm", "kubectl"))]

CHART, RECIPES, PROBE = ROOT / "docker/helm/stallscope", ROOT / "docker/recipes", "/opt/stallscope-probe"
STACKS = Path(os.environ.get("STALLSCOPE_TEST_STACKS") or "stacks")
WITH_STACKS = pytest.mark.skipif(not STACKS.is_dir(), reason="STALLSCOPE_TEST_STACKS is not set")
IMAGE = ["--set", "image.repository=registry.example/stallscope"]
WATCH = {"stallscope/watch": "true"}
PINNED = {"resources": {"limits": {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "2"}}}
CONFINED = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
CONFINED |= {"seccompProfile": {"type": "RuntimeDefault"}}


def pod(*containers, labels=WATCH, annotations=None, **spec):
    listed = [{"name": f"c{n}", "image": "mine", **each} for n, each in enumerate(containers or [{}])]
    metadata = {"name": "tried", "labels": labels, "annotations": annotations or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": listed, **spec}}


def variables(container):
    """As docker/preload.c leaves them, but for its additions to PYTHONPATH and VLLM_PLUGINS."""
    given = {variable["name"]: variable.get("value") for variable in container.get("env", ())}
    defaults = {name.replace("_DEFAULT_", "_"): value for name, value in given.items()}
    return defaults | {name: value for name, value in given.items() if "_DEFAULT_" not in name}


def own_variables(container):
    """Any variable that we added but a default would hide one of the image or of envFrom."""
    return [variable for variable in container["env"] if not variable["name"].startswith("STALLSCOPE_DEFAULT_")]


def watched(admitted):
    """The containers that have all that autostart needs."""
    spec = admitted["spec"]
    found = [each for each in spec["containers"] if variables(each).get("STALLSCOPE_AUTOSTART") == "on"]
    for container in found:
        [init] = [each for each in spec["initContainers"] if each["name"] == "stallscope-probe"]
        mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
        preload = {"name": mounts[PROBE], "mountPath": "/etc/ld.so.preload", "subPath": "ld.so.preload"}
        assert preload | {"readOnly": True} in container["volumeMounts"]
        assert "runAsUser" not in init.get("securityContext", {})  # OpenShift gives each namespace its own UIDs
        assert {"mountPath": PROBE, "name": mounts[PROBE]} in init["volumeMounts"]
        assert mounts.keys() >= {variables(container)[f"STALLSCOPE_{name}"] for name in ("DIR", "STATE_DIR")}
    return [each["name"] for each in found]


def pods_in(manifest):
    """Without our label, so that nothing is injected into them."""
    if isinstance(manifest, dict) and "containers" in manifest:
        yield {**pod(labels={}), "spec": {key: value for key, value in manifest.items() if key != "labels"}}
    elif isinstance(manifest, dict | list):
        for each in manifest.values() if isinstance(manifest, dict) else manifest:
            yield from pods_in(each)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        cluster = ApiServer(stack, tmp_path_factory.mktemp("cluster"))
        cluster.run("helm", "install", "stallscope", CHART, "-n", "baseline", *IMAGE)
        until(lambda: "initContainers" in cluster.create(pod())["spec"])
        yield cluster


def test_a_labelled_pod_is_injected_once_and_another_is_untouched(cluster):
    injected = cluster.create(pod({"securityContext": CONFINED}), "restricted")
    again = cluster.create({**pod(), "spec": injected["spec"]}, "restricted")

    assert (watched(injected), again["spec"]) == (["c0"], injected["spec"])
    assert "stallscope" not in json.dumps(cluster.create(pod(labels={}))["spec"]).lower()


@pytest.mark.parametrize(
    ("containers", "annotation", "expected"),
    [
        ([{"name": "proxy"}, {"name": "main", **PINNED}], None, ["main"]),
        ([{"name": "vllm-router"}, {"args": ["exec vllm serve m"]}], None, ["c1"]),
        ([{}, {"image": "vllm/vllm-openai"}], None, ["c1"]),
        ([PINNED, PINNED], "c1", ["c1"]),
        ([PINNED], "absent", []),
        ([{"volumeMounts": [{"name": "own", "mountPath": "/run/stallscope"}]}], None, []),
        ([{"volumeMounts": [{"name": "own", "mountPath": "/etc/ld.so.preload"}]}], None, []),
    ],
)
def test_it_finds_vllms_container_or_leaves_the_pod_alone(cluster, containers, annotation, expected):
    annotations = {"stallscope/container": annotation} if annotation else {}

    assert watched(cluster.create(pod(*containers, annotations=annotations, volumes=[{"name": "own"}]))) == expected


@pytest.mark.parametrize("resources", [{}, PINNED, {"resources": {"requests": {"cpu": "1"}}}])
def test_the_pod_keeps_what_is_its_own(cluster, resources):
    env = [{"name": "PYTHONPATH", "value": "/app:src"}, {"name": "STALLSCOPE_HOST", "value": "127.0.0.1"}]
    env.append({"name": "VLLM_PLUGINS", "valueFrom": {"configMapKeyRef": {"name": "m", "key": "k"}}})
    own = {"annotations": {"prometheus.io/port": "8000"}, "hostPID": True}
    container = {"env": env, "envFrom": [{"configMapRef": {"name": "m"}}], **resources}

    before, after = (cluster.create(pod(container, labels=labels, **own), "privileged") for labels in ({}, WATCH))

    assert (watched(after), own_variables(after["spec"]["containers"][0])) == (["c0"], env)
    assert (after["status"]["qosClass"], after["metadata"]["annotations"]) == (
        before["status"]["qosClass"],
        own["annotations"],
    )


def test_the_init_container_can_start_in_a_pod_that_runs_as_root(cluster):
    [init] = cluster.create(pod(securityContext={"runAsUser": 0}))["spec"]["initContainers"]

    assert init["securityContext"]["runAsNonRoot"] is False


def test_the_chart_refuses_what_would_keep_pods_waiting(cluster):
    def refusal(*flags):
        done = cluster.attempt("helm", "upgrade", "stallscope", CHART, "-n", "baseline", "--reset-values", *flags)
        return done.stderr if done.returncode else ""

    assert "Set image.repository" in refusal()
    assert "needs a ReadWriteMany claim called absent" in refusal(*IMAGE, "--set", "bundleUrl=pvc://absent")
    assert "Set bundleUrl to" in refusal(*IMAGE, "--set", "bundleUrl=/mnt/incidents")


def test_with_an_existing_secret_every_rendering_is_the_same():
    policy = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"
    first, second = (output("helm", "template", CHART, policy, *IMAGE, "--set", "existingSecret=own") for _ in range(2))

    assert (first == second, "kind: Secret" in first, 'name: "own", key: "token"' in first) == (True, False, True)


def test_an_upgrade_keeps_the_token_and_brings_it_to_other_namespaces(cluster):
    def token(namespace):
        return cluster.run("kubectl", "get", "secret", "stallscope", "-n", namespace, "-o", "jsonpath={.data.token}")

    first = token("baseline")

    cluster.run("helm", "upgrade", "stallscope", CHART, "-n", "baseline", *IMAGE, "--set", "namespaces={restricted}")

    assert [token("baseline"), token("restricted")] == [first, first] != ["", ""]


def test_pull_secrets_and_a_lasting_place_for_incidents(cluster):
    def upgraded(url):
        values = f"bundleUrl={url},image.pullSecrets={{ours,shared}}"
        cluster.run("helm", "upgrade", "stallscope", CHART, "-n", "baseline", *IMAGE, "--set", values)
        return lambda: cluster.create(pod(imagePullSecrets=[{"name": "shared"}]))["spec"]

    def bundle_url(spec):
        return variables(spec["containers"][0]).get("STALLSCOPE_BUNDLE_URL", "")

    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "kept"}, "spec": claim}
    cluster.create(claim, keep=True)

    admit = upgraded("pvc://kept")

    spec = until(lambda: bundle_url(admitted := admit()) and admitted)
    mounts = {f"file://{mount['mountPath']}": mount["name"] for mount in spec["containers"][0]["volumeMounts"]}
    assert {"name": mounts[bundle_url(spec)], "persistentVolumeClaim": {"claimName": "kept"}} in spec["volumes"]
    assert spec["imagePullSecrets"] == [{"name": "shared"}, {"name": "ours"}]
    elsewhere = cluster.create(pod(), "privileged")
    assert (watched(elsewhere), "persistentVolumeClaim" in str(elsewhere["spec"])) == (["c0"], False)
    admit = upgraded("s3://bucket/hangs")
    until(lambda: bundle_url(admit()) == "s3://bucket/hangs")


def test_the_chart_carries_the_alerts_and_the_dashboards(tmp_path):
    versions = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]
    output("helm", "package", CHART, "-d", tmp_path)
    values = [*IMAGE, "--set", "runbookUrl=https://docs.example/runbook"]
    text = output("helm", "template", *tmp_path.iterdir(), *versions, *values)

    by_kind = {each["kind"]: each for each in yaml.safe_load_all(text) if each}

    assert sorted(by_kind) == ["ConfigMap", "PodMonitor", "PrometheusRule", "Secret"]
    alerts = (
        (ROOT / "dashboards/alerts.yaml").read_text().replace('"docs/runbook.md"', '"https://docs.example/runbook"')
    )
    assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load(alerts)
    assert by_kind["ConfigMap"]["data"]["stallscope-fleet.json"] == (ROOT / "dashboards/grafana/fleet.json").read_text()


@pytest.mark.parametrize("example", ["one-pod", "several-nodes"])
def test_an_example(cluster, example):
    flags = ["-n", "baseline", "--dry-run=server", "-o", "json"]

    admitted = json.loads(cluster.run("kubectl", "apply", "-k", ROOT / "docker/kubernetes" / example, *flags))["items"]

    [workload] = [found for found in admitted if found["kind"] != "Service"]
    own = {
        **pod(labels=workload["spec"]["template"]["metadata"]["labels"]),
        "spec": workload["spec"]["template"]["spec"],
    }
    assert (watched(own), own["metadata"]["labels"]) == (["vllm"], WATCH | {"app": "vllm"})
    assert "vllm" not in [each["metadata"]["name"] for each in admitted if each["kind"] == "Service"]
    own["spec"]["containers"][0]["securityContext"] = CONFINED
    assert watched(cluster.create(own, "restricted")) == ["vllm"]


def test_the_component_keeps_what_is_the_pods_own_also_in_a_leaderworkerset(cluster, tmp_path):
    env = [{"name": "PYTHONPATH", "value": "/app"}, {"name": "VLLM_PLUGINS", "value": "mine"}]
    spec = pod({"name": "proxy", **PINNED}, {"name": "vllm-worker", "env": env, **PINNED}, hostPID=True)["spec"]
    group = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    group["metadata"] = {"name": "set", "labels": WATCH | {"stallscope/watch-leader": "true"}}
    group["spec"] = {"leaderWorkerTemplate": {f"{role}Template": {"spec": spec} for role in ("leader", "worker")}}
    (tmp_path / "set.yaml").write_text(json.dumps(group))
    shutil.copytree(ROOT / "docker/kubernetes/base", tmp_path / "base")
    (tmp_path / "kustomization.yaml").write_text("{resources: [set.yaml], components: [base]}")

    rendered = yaml.safe_load(output("kubectl", "kustomize", tmp_path))

    leader, worker = (cluster.create(template, "privileged") for template in pods_in(rendered))
    assert [template["metadata"]["labels"] for template in rendered["spec"]["leaderWorkerTemplate"].values()] == [
        WATCH
    ] * 2

    assert (leader["spec"], watched(worker), worker["status"]["qosClass"]) == (
        worker["spec"],
        ["vllm-worker"],
        "Guaranteed",
    )
    assert own_variables(worker["spec"]["containers"][1]) == env


@pytest.mark.parametrize("recipe", ["kserve", "leaderworkerset", "kuberay"])
def test_the_pods_of_a_recipe(cluster, recipe):
    pods = list(pods_in(list(yaml.safe_load_all((RECIPES / f"{recipe}.yaml").read_text()))))

    assert {len(watched(cluster.create(each))) for each in pods} == {1}


@pytest.fixture(scope="module")
def with_crds(cluster):
    monitoring = "prometheus-operator/example/prometheus-operator-crd/monitoring.coreos.com"
    for crd in (
        "lws/config/crd/bases/leaderworkerset.x-k8s.io_leaderworkersets.yaml",
        "kuberay/ray-operator/config/crd/bases/ray.io_rayclusters.yaml",
        "kserve/config/crd/full/serving.kserve.io_inferenceservices.yaml",
        f"{monitoring}_podmonitors.yaml",
        f"{monitoring}_prometheusrules.yaml",
    ):
        cluster.run("kubectl", "create", "-f", STACKS / crd)
    runtime = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "nvidia"},
        "handler": "nvidia",
    }
    cluster.create(runtime, keep=True)  # production-stack asks for it
    until(lambda: not cluster.attempt("kubectl", "wait", "--for=condition=Established", "crd", "--all").returncode)
    return cluster


@WITH_STACKS
@pytest.mark.thorough
def test_the_chart_fits_the_prometheus_operators_crds(with_crds):
    with_crds.run("helm", "upgrade", "stallscope", CHART, "-n", "baseline", *IMAGE)

    assert (
        len(with_crds.run("kubectl", "get", "podmonitor,prometheusrule", "-n", "baseline", "-o", "name").split()) == 2
    )


@WITH_STACKS
@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["kserve", "leaderworkerset", "kuberay", "production-stack", "llm-d"])
def test_a_recipe_fits_its_projects_chart_or_crd(with_crds, tmp_path, recipe):
    charts = {"production-stack": "production-stack/helm", "llm-d": "llm-d-modelservice/charts/llm-d-modelservice"}
    text = (file := RECIPES / f"{recipe}.yaml").read_text()
    if recipe in charts:
        chart = shutil.copytree(STACKS / charts[recipe], tmp_path / "chart")
        if not (chart / "charts").exists():  # its optional subcharts would have to be downloaded
            (chart / "Chart.yaml").write_text((chart / "Chart.yaml").read_text().partition("dependencies:")[0])
        text = output("helm", "template", "it", chart, "-n", "baseline", "-f", file)

    admitted = [with_crds.create(each) for each in yaml.safe_load_all(text) if each]

    pods = [with_crds.create(each) for each in pods_in(admitted) if "stallscope-probe" in str(each)]
    assert {len(watched(each)) for each in pods} == {1}
