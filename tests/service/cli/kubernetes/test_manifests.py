"""What `grouphead kubernetes` asks of a cluster. tests/deploy/ runs it on a real one."""

import json
import re

import pytest

from grouphead_service.cli.main import build_parser


def expanded(text, variables):
    """As Kubernetes treats a command's words and variables' values."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def test_each_pod_runs_its_node_of_the_job(kubernetes):
    printed = kubernetes("--nodes", 2, "--workers", 2, "--stop-timeout", 200, "--namespace", "no")
    kinds = [(each["kind"], each["metadata"]["namespace"]) for each in printed.objects]
    assert kinds == [("ConfigMap", "no"), ("Service", "no"), ("Job", "no")]
    service, spec = printed.objects[1], printed.job["spec"]
    assert (spec["completionMode"], spec["completions"], spec["parallelism"]) == ("Indexed", 2, 2)
    first = spec["template"]["metadata"]["labels"] | {
        "batch.kubernetes.io/job-completion-index": "0"
    }
    assert service["spec"]["selector"] == first
    variables = {"JOB_COMPLETION_INDEX": "1", "POD_NAMESPACE": "no"}
    words = [expanded(word, variables) for word in printed.container["args"]]
    run = build_parser(["run"]).parse_args(words)
    assert (run.nodes, run.node_rank, run.workers, run.device) == (2, 1, 2, "cuda")
    assert str(run.head) == f"{service['metadata']['name']}.no.svc:7420"
    assert run.resume_if_present
    assert printed.pod["terminationGracePeriodSeconds"] > run.stop_timeout == 200
    assert "device is auto, so the pods ask for GPUs" in printed.notes


@pytest.mark.parametrize(
    ("words", "requests", "limits"),
    [
        (
            "--workers 4 --set shard_size=16 --resource rdma/hca=1",
            {"memory": "16Gi"},
            {"cpu": "8", "nvidia.com/gpu": "2", "rdma/hca": "1"},
        ),
        ("--device cpu --set resources.threads=3", {"memory": "2Gi"}, {"cpu": "3"}),
        ("--device cpu --set resources.host_memory=1.5G", {}, {"cpu": "1", "memory": "2560Mi"}),
        ("--device cpu --cpus 500m --memory 3G", {}, {"cpu": "500m", "memory": "3Gi"}),
    ],
)
def test_a_pod_asks_for_its_share(kubernetes, words, requests, limits):
    container = kubernetes("--nodes", 2, *words.split()).container
    assert container["resources"] == {"requests": requests | limits, "limits": limits}
    shown = [each["value"] for each in container["env"] if each["name"] == "NVIDIA_VISIBLE_DEVICES"]
    assert shown == ([] if "nvidia.com/gpu" in limits else ["void"])


def test_a_job_that_names_no_workers_has_one_in_each_pod(kubernetes):
    printed = kubernetes("--nodes", 4, "--set", "resources=null", "--set", "shard_size=null")
    assert printed.flag("--workers") == "4"


def test_only_what_a_retry_can_mend_is_retried(kubernetes):
    spec = kubernetes("--restarts", 3).job["spec"]
    disruption, *rules = spec["podFailurePolicy"]["rules"]
    assert disruption["onPodConditions"] == [{"type": "DisruptionTarget", "status": "True"}]
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    assert actions == dict.fromkeys((1, 2, 4, 7), "FailJob") | {6: "Ignore"}
    assert (spec["backoffLimitPerIndex"], spec["maxFailedIndexes"]) == (3, 0)


@pytest.mark.slow
def test_any_change_gives_other_objects_and_another_folder(kubernetes, project):
    def names(*words):
        printed = kubernetes(*words)
        return {printed.flag("--out"), *(each["metadata"]["name"] for each in printed.objects)}

    first = names()
    assert names() == first
    assert names("--set", "seed=2").isdisjoint(first)
    assert names("--image", "lab/gh:2").isdisjoint(first)
    named = names("--name", "mine")
    (project / "swish.py").write_text((project / "swish.py").read_text() + "# Changed\n")
    assert names().isdisjoint(first)
    # Kubernetes refuses to change the pods of a Job that exists.
    assert names("--name", "mine") & named == {"mine"}


def test_only_resume_leads_to_an_earlier_folder(kubernetes):
    printed = kubernetes("--resume", "/output/digits-0123/")
    assert printed.flag("--out") == "/output/digits-0123"
    assert {"--resume", "--resume-if-present"} & {*printed.container["args"]} == {"--resume"}
    assert kubernetes("--resume", "digits-4567").job["metadata"] != printed.job["metadata"]


def test_text_stays_text(kubernetes, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_TOKEN", "a-token-that-is-never-printed")
    values = [
        "on",
        "y",
        "1e3",
        "010",
        "0o7",
        "1_0",
        "",
        "$(HOME) $$ $",
        "a\n---\nb: 'é\x1b\u202e",
        "~",
    ]
    words = [word for i, value in enumerate(values) for word in ("--env", f"V{i}={value}")]
    printed = kubernetes(*words, "--set", "name=2 Größen/$(HOME)" + "x" * 80, "--queue", "010")
    given = [each["value"] for each in printed.container["env"] if each["name"].startswith("V")]
    assert [expanded(each, {"HOME": "/tmp"}) for each in given] == values
    assert all(f'value: "{value}"' in printed.text for value in values[:7])
    assert printed.text.isascii()
    assert "never-printed" not in printed.text
    assert re.fullmatch(r"job-2-groen-home-x{22}-[0-9a-f]{10}", printed.job["metadata"]["name"])
    assert printed.job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "010"
    assert printed.job["spec"]["suspend"]


@pytest.mark.slow
def test_json_has_the_same_objects(kubernetes):
    assert json.loads(kubernetes("--json").text)["items"] == kubernetes().objects


def test_insecure_needs_only_the_token(kubernetes):
    printed = kubernetes("--insecure", "--secret", "lab")
    assert "--insecure" in printed.container["args"]
    assert not printed.mounted("secret")
    assert printed.container["env"][0]["valueFrom"] == {
        "secretKeyRef": {"name": "lab", "key": "token"}
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "--nodes 4",
            "job.yaml:39: 2 worker(s) cannot be spread evenly over 4 pods; give --workers 4",
        ),
        ("--nodes 2 --workers 1", "1 worker(s) cannot be spread evenly"),
        ("--name 1st", "is not a Job's name"),
        ("--namespace My_Lab", "is not a namespace's name"),
        ("--data Sets:/data", "is not CLAIM[/FOLDER][:PATH]"),
        ("--data sets/../x:/data", "is not CLAIM[/FOLDER][:PATH]"),
        ("--data sets:/usr", 'the pod needs "/usr" itself'),
        ("--data a:/sets --data b:/sets/", 'two volumes are at "/sets"'),
        ("--resume ..", "is not a folder's name"),
        ("--env NCCL_DEBUG", "is not NAME=VALUE"),
        ("--env GROUPHEAD_TOKEN=x", "is set for each pod already"),
        ("--env NVIDIA_VISIBLE_DEVICES=all", "is set for each pod already"),
        ("--resource nvidia.com/gpu=2", "give --workers instead"),
        ("--toleration a=b:Never", "is not a taint"),
        ("--memory 16", "give it a unit"),
        ("--memory 1G --set resources.host_memory=2G", "less than resources.host_memory"),
        ("--cpus 0", "is not a number of cores"),
        ("--user 0", "other than root"),
    ],
)
def test_a_wrong_flag_prints_nothing(kubernetes, words, message):
    printed = kubernetes(*words.split())
    assert (printed.code, printed.text) == (2, "")
    assert message in printed.notes
