"""The chart on a real Kubernetes. Jobs have no restarts to spend, unless a test gives them one."""

import base64
import hashlib
import http.client
import json
import re
import ssl
import sys
from pathlib import Path

import pytest

from tests import commands
from tests.deploy.helm.release import CHART, COORDINATOR, Release, write_job
from tests.service.agent.isolation.boxes import write_wheel
from tests.service.cluster import make_certificate

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def local_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    done = commands.run_grouphead("run", write_job(folder), "--out", folder / "out")
    assert done.returncode == 0, done.stderr
    return (folder / "out/weights.safetensors").read_bytes()


@pytest.fixture
def lab(cluster, namespace, image, tmp_path):
    cluster.load(image.archive)
    return Release(namespace, image, tmp_path)


def names(pods):
    return [pod["metadata"]["name"] for pod in pods]


def identities(pods):
    """They change when a pod is replaced, or its container restarted."""
    return {
        (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"])
        for pod in pods
    }


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def first_steps(job):
    """The step at which each attempt began."""
    return [int(step) for step in re.findall(r"began at step (\d+)", json.dumps(job["events"]))]


def over_tls(lab, port):
    context = ssl.create_default_context(cafile=lab.ca_file)
    host = lab.host.replace("coordinator", "metrics") if port == 9420 else lab.host
    return context.wrap_socket(lab.namespace.cluster.connect(host, port), server_hostname=lab.host)


def fetch(lab, path, host, port=7421):
    connection = http.client.HTTPConnection(host)
    with over_tls(lab, port) as connection.sock:
        connection.request("GET", path, headers={"Authorization": f"Bearer {lab.token}"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def secrets(namespace):
    found = namespace.list("secrets", "--selector=app.kubernetes.io/name=grouphead")
    return {each["metadata"]["name"]: each["data"] for each in found}


def test_a_job_trains_across_two_pods_and_shows_in_the_dashboard(lab, local_weights):
    lab.install("--set=metrics=true,ingress.host=grouphead.example")
    job, weights = lab.finish(lab.submit())
    node = lab.pods()[0]["spec"]["nodeName"]
    assert sorted(worker["host"] for worker in job["workers"]) == [f"{node}-a", f"{node}-b"]
    assert (weights, job["notices"]) == (local_weights, [])
    for host in lab.host, "grouphead.example":
        status, page = fetch(lab, "/", host)
        assert (status, job["id"] in page) == (200, True)
    assert fetch(lab, "/", "another.example")[0] == 400
    assert 'grouphead_jobs{state="succeeded"} 1' in fetch(lab, "/metrics", lab.host, 9420)[1]


def test_the_notes_commands_work_and_an_agent_has_only_what_it_needs(lab, cluster, tmp_path):
    text = "$(HOME) $$ {{ .Release.Name }} \"'\n# é: <no value>"
    lab.values["agents"]["env"] = {"TEXT": text}
    lines = [line for line in lab.install().partition("NOTES:")[2].splitlines() if line[:2] == "  "]
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/grouphead").write_text(f'exec {sys.executable} -m grouphead_service "$@"')
    (tmp_path / "bin/grouphead").chmod(0o755)
    script = "\n".join(["PATH=$PWD/bin:$PATH", "trap 'kill $!' EXIT", *lines])
    done = cluster.run(["sh", "-ec", script], cwd=tmp_path, env=commands.environment())
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count(" free "), "grouphead_" in done.stdout) == (2, True)

    agent = names(lab.pods("agent"))[0]
    assert lab.inside(agent, "printenv", "TEXT", "OMP_NUM_THREADS") == f"{text}\n1\n"
    assert lab.inside(agent, "ls", "/etc/grouphead/tls") == "ca.crt\n"
    assert lab.inside(agent, "ls", "-A", "/var/lib/grouphead/state") == ""
    assert "job.yaml" in lab.inside(agent, "ls", "/the same claim").split()
    for pod in agent, COORDINATOR:
        assert lab.inside(pod, "id", "-u") == "10001\n"
        mounts = dict(
            line.split()[1:4:2] for line in lab.inside(pod, "cat", "/proc/mounts").splitlines()
        )
        assert mounts["/"].startswith("ro,")
        assert not any("serviceaccount" in path for path in mounts)
        assert pod == COORDINATOR or mounts[str(lab.data)].startswith("ro,")


def test_a_job_installs_its_packages_under_an_account_that_the_image_lacks(lab, local_weights):
    cache = lab.namespace.claim("cache")
    lab.values["agents"] |= {
        "podSecurityContext": {"runAsUser": 1500, "runAsGroup": 1500},
        "cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}},
    }
    lab.install()
    with (lab.job.parent / "pace.py").open("a") as source:
        source.write("import gh_sample\nassert (gh_sample.VALUE, os.getuid()) == (7, 1500)\n")
    given = {"packages": [str(write_wheel(lab.data, 7))], "variables": {"PIP_NO_INDEX": "1"}}
    job = lab.grouphead("submit", lab.job, "--set", f"environment={json.dumps(given)}")
    assert lab.finish(job["id"])[1] == local_weights
    assert any(cache.rglob("gh_sample*"))


def test_a_job_loses_no_step_when_an_agents_pod_is_deleted(lab, local_weights):
    lab.install()
    before = lab.start_slowly()
    lab.namespace.kubectl("delete", "pod", names(lab.pods("agent"))[0], "--timeout=120s")
    job, weights = lab.finish(before["id"])
    assert (weights, job["attempt"]) == (local_weights, 2)
    assert first_steps(job)[1] >= before["step"]
    assert len(lab.grouphead("devices")) == 2


def test_a_job_restarts_when_an_agent_is_killed_outright(lab, local_weights):
    lab.values["coordinator"]["args"] = ["--restarts=1", "--checkpoint-every=2"]
    lab.install()
    before = lab.reach(lab.start_slowly()["id"], lambda job: job["checkpoint_step"])
    kill = "import psutil; [p.kill() for p in psutil.process_iter() if 'agent' in p.cmdline()]"
    agent = names(lab.pods("agent"))[0]
    lab.namespace.kubectl("exec", agent, "--", "python", "-c", kill, check=False)
    lab.reach(before["id"], lambda job: job["attempt"] == 2)
    job, weights = lab.finish(before["id"])
    assert weights == local_weights
    assert first_steps(job)[1] >= before["checkpoint_step"]


def test_a_job_trains_on_while_the_coordinator_is_deleted_and_stays_away(lab, local_weights):
    lab.install()
    before, agents, namespace = lab.start_slowly(), lab.pods("agent"), lab.namespace
    namespace.kubectl("delete", "pod", COORDINATOR)
    lab.await_service()
    step = lab.grouphead("status", before["id"])["step"]
    lab.reach(before["id"], lambda job: job["step"] > step)
    namespace.kubectl("scale", "statefulset/lab-coordinator", "--replicas=0")
    namespace.until(lambda: not any(map(is_ready, lab.pods("agent"))), "agents not to be ready")
    for pod in agents:
        liveness = pod["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]
        lab.inside(pod["metadata"]["name"], *liveness)
    namespace.kubectl("scale", "statefulset/lab-coordinator", "--replicas=1")
    lab.await_service()
    job, weights = lab.finish(before["id"])
    assert (weights, job["attempt"]) == (local_weights, 1)
    assert identities(lab.pods("agent")) == identities(agents)


def test_an_upgrade_of_all_pods_loses_neither_a_running_job_nor_a_queued_one(lab, local_weights):
    lab.install()
    before, queued = lab.start_slowly(), lab.submit()
    pods, kept = identities(lab.pods()), secrets(lab.namespace)
    assert lab.grouphead("status", queued)["state"] == "queued"
    # A new name means a new certificate, and so new pods.
    lab.values["names"].append("grouphead.example")
    lab.apply("--wait", "--timeout=4m")
    lab.await_service()
    lab.reach(before["id"], lambda job: job["attempt"] == 2)
    assert len(identities(lab.pods()) - pods) == 3
    job, weights = lab.finish(before["id"])
    assert (weights, job["attempt"]) == (local_weights, 2)
    assert first_steps(job)[1] >= before["step"]
    assert lab.finish(queued)[1] == local_weights
    now = secrets(lab.namespace)
    assert [now[name] == kept[name] for name in ("lab-ca", "lab-agent-token")] == [True, True]
    with over_tls(lab, 7421) as link:
        assert ("DNS", "grouphead.example") in link.getpeercert()["subjectAltName"]


def test_agents_outwait_a_broken_upgrade_until_it_is_rolled_back(lab, local_weights):
    lab.install()
    before, namespace = lab.start_slowly(), lab.namespace
    old = names(lab.pods("agent"))
    # The coordinator goes first, so that the agents find none as they leave.
    lab.apply("--set=coordinator.image=localhost/absent:1")
    namespace.until(
        lambda: "absent" in json.dumps([pod["spec"] for pod in lab.pods("coordinator")]),
        "the broken coordinator",
    )
    lab.apply("--set=image=localhost/absent:1")
    for pod in old:
        namespace.until(lambda: "to checkpoint" in namespace.logs(pod), "an agent to wait")  # noqa: B023
    namespace.helm("rollback", "lab", "1", "--wait", "--timeout=4m")
    lab.await_service()
    lab.reach(before["id"], lambda job: job["attempt"] == 2)
    job, weights = lab.finish(before["id"])
    assert weights == local_weights
    assert first_steps(job)[1] >= before["step"]


def test_jobs_tokens_and_the_authority_outlast_an_uninstall(lab):
    lab.values["agents"]["nodeSelector"] = {"absent": "label"}
    lab.install()
    job, tokens, authority = lab.submit(), lab.grouphead("token", "list"), lab.ca_file.read_text()
    lab.namespace.helm("uninstall", "lab", "--wait")
    lab.install()
    assert lab.grouphead("status", job)["state"] == "queued"
    assert (lab.grouphead("token", "list"), lab.ca_file.read_text()) == (tokens, authority)


def test_the_users_own_secrets_and_a_renewal_with_no_restart(lab, tmp_path):
    namespace, token = lab.namespace, hashlib.sha256(b"the lab's").hexdigest()
    hosts = f"DNS:lab-coordinator.{namespace.name}.svc,DNS:{lab.host}"
    pairs = [make_certificate(tmp_path / name, hosts) for name in ("old", "new")]
    trusted = b"".join(certificate.read_bytes() for certificate, _ in pairs)

    def store(name, data):
        data = {key: base64.b64encode(value).decode() for key, value in data.items()}
        namespace.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
        )

    def store_pair(pair):
        certificate, key = map(Path.read_bytes, pair)
        store("own-tls", {"tls.crt": certificate, "tls.key": key, "ca.crt": trusted})

    def serves(pair):
        with over_tls(lab, 7421) as link:
            return link.getpeercert(True) == ssl.PEM_cert_to_DER_cert(pair[0].read_text())

    store("own-token", {"token": f"{token}\n".encode()})
    store_pair(pairs[0])
    lab.install("--set=tlsSecret=own-tls,agentTokenSecret=own-token,service.type=NodePort")
    pods = lab.pods()
    assert (secrets(namespace), serves(pairs[0])) == ({}, True)
    assert (
        lab.inside(names(lab.pods("agent"))[0], "cat", "/etc/grouphead/agent/token") == f"{token}\n"
    )
    assert [each["state"] for each in lab.grouphead("devices")] == ["free", "free"]
    store_pair(pairs[1])
    # A change to a pod has the kubelet look at its volumes now, and not within a minute or two.
    namespace.kubectl("annotate", "pod", COORDINATOR, "renewed=yes")
    namespace.until(lambda: serves(pairs[1]), "the renewed certificate", 180)
    assert identities(lab.pods()) == identities(pods)
    listed = [(each["name"], each["role"]) for each in lab.grouphead("token", "list")]
    assert listed == [("agent-token-file", "agent"), ("admin", "admin")]


def test_users_reach_it_through_a_node_port(lab, cluster):
    node = json.loads(cluster.kubectl("get", "nodes", "--output=json"))["items"][0]
    address = node["status"]["addresses"][0]["address"]
    lab.values["agents"]["nodeSelector"] = {"absent": "label"}
    lab.values |= {
        "names": [address],
        "service": {"type": "NodePort", "nodePorts": {"grpc": 30420}},
    }
    assert f"GROUPHEAD_ADDRESS={address}:30420 " in lab.install()
    assert lab.grouphead("list", address=f"{address}:30420") == []


def test_the_defaults_get_a_pod_with_a_gpu_under_the_restricted_standard(namespace):
    # The image is not there, and no registry is to be asked for it.
    namespace.helm("install", "lab", CHART, "--set=imagePullPolicy=Never")

    def scheduled():
        pods = [pod["spec"] for pod in namespace.list("pods") if "nodeName" in pod["spec"]]
        return len(pods) == 2 and {pod["containers"][0]["name"]: pod for pod in pods}

    agent = namespace.until(scheduled, "both pods to be given a node")["agent"]
    assert agent["containers"][0]["resources"]["requests"]["nvidia.com/gpu"] == "1"


def test_the_api_server_accepts_the_values_in_the_docs(namespace):
    page = (CHART.parents[1] / "docs/helm.md").read_text()
    examples = [
        text for text in re.findall(r"```yaml\n(.*?)```", page, re.S) if "kind:" not in text
    ]
    assert len(examples) >= 3
    for values in examples:
        manifests = namespace.helm("template", "lab", CHART, "--values=-", input=values)
        namespace.kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", input=manifests)


def test_rendering_again_without_the_cluster_cannot_replace_the_secrets(namespace, cluster):
    def apply():
        manifests = namespace.helm("template", "lab", CHART, "--show-only=templates/secrets.yaml")
        return cluster.run(["kubectl", "-n", namespace.name, "apply", "-f-"], input=manifests)

    assert apply().returncode == 0
    first = secrets(namespace)
    assert apply().stderr.count("field is immutable") == len(first) == 3
    assert secrets(namespace) == first
