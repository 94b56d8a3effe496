"""What the chart makes of its values, with Helm alone."""

import json
import subprocess
import tomllib

import pytest
import yaml

from tests.deploy.files import ROOT
from tests.deploy.helm.release import CHART
from tests.deploy.programs import require


def helm(*words, values=None):
    require(helm="kubernetes-helm")
    command = ["helm", *words, CHART, "--values=-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(**values):
    done = helm("template", "lab", values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


def pod(workload):
    return workload["spec"]["template"]["spec"]


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.deploy
def test_it_lints():
    done = helm("lint", "--strict")
    assert done.returncode == 0, done.stdout


@pytest.mark.deploy
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("agent: {gpus: 2}", "'agent' not allowed"),
        ("agents: {gpu: 2}", "'gpu' not allowed"),
        ("agents: {gpus: two}", "/agents/gpus"),
        ("agents: {sharedMemory: 8GB}", "/agents/sharedMemory"),
        ("agents: {env: {NCCL_IB_DISABLE: 1}}", "want string"),
        ("agents: {resources: {limit: {cpu: 4}}}", "'limit' not allowed"),
        ("agents: {resources: {limits: {cpus: 4}}}", "cpus"),
        ("agents: {resources: {limits: {nvidia.com/gpu: 4}}}", "as `gpus`"),
        ("agents: {env: {NVIDIA_VISIBLE_DEVICES: all}}", "the device plugin's choice"),
        ("agents: {podSecurityContext: {runAsuser: 5}}", "runAsuser"),
        ("agents: {data: [{path: data, volume: {nfs: {}}}]}", "/agents/data/0/path"),
        ("agents: {data: [{path: /data, volume: {claimName: {}}}]}", "claimName"),
        ("agents: {data: [{path: /data, volume: {}}]}", "/agents/data/0/volume"),
        ("agents: {groups: [{name: a}, {name: a}]}", 'two are named "a"'),
        ("coordinator: {storage: {size: 100}}", "/coordinator/storage/size"),
        ("names: ['https://lab.example']", "/names/0"),
        ("names: ['lab.example:7420']", "/names/0"),
        ("metrics: 'false'", "want boolean"),
        ("service: {nodePorts: {grpc: 30420}}", "needs a service.type"),
        ("ingress: {className: nginx}", "without ingress.host"),
    ],
)
def test_a_mistake_is_named(values, message):
    done = helm("template", "lab", values=yaml.safe_load(values))
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


@pytest.mark.deploy
def test_a_release_name_that_no_pod_or_service_could_have_is_refused():
    for name in "1st", "a.b", "a" * 41:
        assert "a release's name must" in helm("template", name).stderr


@pytest.mark.deploy
def test_a_group_changes_only_its_own_agents():
    shared = {"gpus": 2, "nodeSelector": {"lab": "yes"}, "resources": {"limits": {"rdma/ib": 1}}}
    large = {"name": "large", "gpus": 8, "nodeSelector": {"size": "8"}}
    made = render(agents=shared | {"groups": [large, {"name": "cpu", "gpus": 0}, {"name": "rest"}]})
    pods = [pod(made[f"DaemonSet/lab-agent-{name}"]) for name in ("large", "cpu", "rest")]
    assert [each["containers"][0]["resources"]["limits"] for each in pods] == [
        {"rdma/ib": 1, "nvidia.com/gpu": 8},
        {"rdma/ib": 1},
        {"rdma/ib": 1, "nvidia.com/gpu": 2},
    ]
    assert [sorted(each["nodeSelector"]) for each in pods] == [["lab", "size"], ["lab"], ["lab"]]
    hidden = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert [hidden in each["containers"][0]["env"] for each in pods] == [False, True, False]


@pytest.mark.deploy
def test_a_claim_at_several_paths_is_one_volume():
    sets, other = ({"persistentVolumeClaim": {"claimName": name}} for name in ("sets", "work"))
    data = [
        {"path": "/a", "volume": sets},
        {"path": "/b", "volume": sets, "subPath": "on", "writable": True},
        {"path": "/c", "volume": other},
    ]
    made = pod(render(agents={"data": data})["DaemonSet/lab-agent"])
    claims = {v["name"]: v["persistentVolumeClaim"] for v in made["volumes"] if "data" in v["name"]}
    assert claims == {"data-0": {"claimName": "sets"}, "data-2": {"claimName": "work"}}
    assert made["containers"][0]["volumeMounts"][-3:] == [
        {"name": "data-0", "mountPath": "/a", "readOnly": True},
        {"name": "data-0", "mountPath": "/b", "readOnly": False, "subPath": "on"},
        {"name": "data-2", "mountPath": "/c", "readOnly": True},
    ]
    data[2]["volume"] = {"persistentVolumeClaim": {"claimName": "sets", "readOnly": True}}
    assert "sets is given twice" in helm("template", "a", values={"agents": {"data": data}}).stderr


@pytest.mark.deploy
def test_with_the_users_own_secrets_every_rendering_is_the_same():
    own = {"tlsSecret": "tls", "agentTokenSecret": "token"}
    assert render(**own) == render(**own)


@pytest.mark.deploy
def test_only_agents_may_connect_to_agents_unless_they_are_on_the_hosts_network():
    made = render()
    policy = made["NetworkPolicy/lab-agents"]["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    chosen = policy["podSelector"]["matchLabels"].items()
    workloads = made["DaemonSet/lab-agent"], made["StatefulSet/lab-coordinator"]
    labels = [each["spec"]["template"]["metadata"]["labels"].items() for each in workloads]
    assert [chosen <= each for each in labels] == [True, False]
    made = render(agents={"hostNetwork": True})
    assert "NetworkPolicy/lab-agents" not in made
    assert pod(made["DaemonSet/lab-agent"])["dnsPolicy"] == "ClusterFirstWithHostNet"
