"""The cluster does what the tests of the Job and the chart rely on."""

import pytest

from tests.deploy.cluster.pods import pod

pytestmark = pytest.mark.deploy

SERVER = "import http.server as h, os; os.chdir('/volume'); h.test(h.SimpleHTTPRequestHandler)"
CLIENT = """
import pathlib, time, urllib.request
for name in ("proxied", "headless"):
    while not pathlib.Path("/volume", name).exists():
        try:
            urllib.request.urlretrieve(f"http://{name}:8000/greeting", f"/volume/{name}")
        except OSError as error:
            print(name, error)
            time.sleep(0.5)
"""


@pytest.fixture(autouse=True)
def _loaded(cluster, image):
    cluster.load(image.archive)


def python_pod(name, image, code, **options):
    return pod(name, image.name, ["python", "-u", "-c", code], **options)


def service(name, **spec):
    spec |= {"selector": {"pod": "server"}, "ports": [{"port": 8000}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def test_pods_share_files_with_the_test_and_find_services_by_name(cluster, namespace, image):
    (namespace.claim("served") / "greeting").write_text("hello")
    fetched = namespace.claim("fetched")
    namespace.apply([service("proxied"), service("headless", clusterIP="None")])
    namespace.apply(python_pod("server", image, SERVER, claim="served"))
    namespace.apply(python_pod("client", image, CLIENT, claim="fetched"))
    namespace.until(
        lambda: namespace.get("pod/client")["status"]["phase"] == "Succeeded", "its end"
    )
    assert [(fetched / name).read_text() for name in ("proxied", "headless")] == ["hello", "hello"]

    with cluster.connect(f"proxied.{namespace.name}", 8000) as connection:
        connection.sendall(b"GET /greeting HTTP/1.0\r\n\r\n")
        with connection.makefile() as reply:
            assert reply.read().endswith("\n\nhello")
    with pytest.raises(ConnectionError, match="refused"):
        cluster.connect(f"headless.{namespace.name}", 8001)


def test_a_pod_that_is_not_restricted_is_refused(namespace, image):
    lax = python_pod("lax", image, "")
    del lax["spec"]["securityContext"]["runAsNonRoot"]
    with pytest.raises(AssertionError, match='forbidden: violates PodSecurity "restricted'):
        namespace.apply(lax)


def test_the_fake_gpus_are_counted_but_are_no_devices(namespace, image):
    code = "import glob; print(glob.glob('/dev/nvidia*'))"
    namespace.apply([python_pod("two", image, code, gpus=2), python_pod("nine", image, "", gpus=9)])
    assert namespace.until(lambda: namespace.logs("two"), "its output") == "[]\n"
    namespace.until(lambda: "Insufficient nvidia.com/gpu" in namespace.report(), "the refusal")


def test_a_failed_job_ends_the_wait_and_the_report_has_its_log(namespace, image):
    failing = python_pod("job", image, "raise SystemExit('the cause')")
    spec = {"backoffLimit": 0, "template": {"spec": failing["spec"]}}
    namespace.apply(
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": spec}
    )
    with pytest.raises(AssertionError, match="job/j is Failed, not Complete"):
        namespace.wait("job/j", "Complete")
    assert "the cause\n" in namespace.report()
    assert "BackoffLimitExceeded" in namespace.report()
