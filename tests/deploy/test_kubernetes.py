"""The manifests: built by kustomize, checked by a real API server, and their containers' commands run."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from pathlib import Path

import pytest
import requests
import yaml

from tests.deploy.sandbox import CONDA, SPIKING, assert_spike_is_archived
from tests.support.processes import ROOT, eventually, execute, free_port
from trainvitals_daemon.cli.keygen import make_keys

pytestmark = pytest.mark.wide

DOCKERFILE = (ROOT / "deploy/docker/Dockerfile").read_text()
IMAGE = {
    key: json.loads(value) for key, value in re.findall(r"^(\w+) (?:CMD )?(\[.*)", DOCKERFILE, re.MULTILINE)
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """By folder, and by kind."""
    copy = shutil.copytree(
        ROOT / "deploy/kubernetes",
        tmp_path_factory.mktemp("k8s") / "copy",
        ignore=shutil.ignore_patterns("keys"),
    )
    make_keys(copy / "pytorchjob/keys", None)
    return {
        path.name: {
            it["kind"]: it for it in yaml.safe_load_all(execute(CONDA / "kustomize", "build", path).stdout)
        }
        for path in copy.iterdir()
    }


def templates_of(item):
    spec = item.get("spec", {})
    return [
        it["template"] for it in (spec, *spec.get("pytorchReplicaSpecs", {}).values()) if "template" in it
    ]


@pytest.fixture
def create(folder):
    """Posts to a real kube-apiserver, which refuses unknown fields."""
    client, peer, port = (free_port() for _ in range(3))
    (folder / "tokens").write_text("test,test,1,system:masters\n")
    execute("openssl", "genrsa", "-out", folder / "key", "2048")
    store = f"http://127.0.0.1:{client}"
    commands = [
        f"etcd --data-dir={folder}/etcd --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
        f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} "
        f"--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir={folder} "
        f"--token-auth-file={folder}/tokens --service-account-issuer=test "
        f"--service-account-key-file={folder}/key "
        f"--service-account-signing-key-file={folder}/key --service-cluster-ip-range=127.1.0.0/24",
    ]

    def post(item, namespace=""):
        version, plural = item["apiVersion"], f"{item['kind'].lower()}s"
        within = f"namespaces/{namespace}/" if namespace else ""
        path = f"{'apis' if '/' in version else 'api'}/{version}/{within}{plural}"
        url = f"https://127.0.0.1:{port}/{path}?fieldValidation=Strict{'&dryRun=All' * bool(namespace)}"
        return requests.post(
            url, json=item, headers={"Authorization": "Bearer test"}, verify=folder / "apiserver.crt"
        )

    def has_namespace(level):
        labels = {"pod-security.kubernetes.io/warn": level}
        with contextlib.suppress(OSError):
            return post(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": level, "labels": labels}}
            ).ok

    with contextlib.ExitStack() as stack:
        for command in commands:
            program, *flags = command.split()
            server = subprocess.Popen(
                [CONDA / program, *flags], stderr=stack.enter_context((folder / f"{program}.log").open("w"))
            )
            stack.enter_context(server)
            stack.callback(server.kill)
        eventually(lambda: has_namespace("restricted"), 120)
        assert has_namespace("privileged")
        yield post


def test_api_server_accepts_them_without_a_warning(built, create):
    """The operators' kinds are checked too if TEST_KUBERNETES_CRDS names a folder with their definitions."""
    crds = os.environ.get("TEST_KUBERNETES_CRDS")
    for path in Path(crds).iterdir() if crds else ():
        assert create(yaml.safe_load(path.read_text())).ok
    for name, items in built.items():
        level = "privileged" if name == "daemonset" else "restricted"
        pods = [
            {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": template}
            for template in templates_of(items.get("PyTorchJob", {}))
        ]
        known = [it for it in items.values() if crds or "." not in it["apiVersion"]]
        for item in (*known, *pods):
            # A new kind takes a moment to be served.
            eventually(lambda: create(item, level).status_code != 404)  # noqa: B023
            answer = create(item, level)
            assert (answer.status_code, answer.headers.get("Warning")) == (201, None), answer.text

    job = built["job"]["Job"]
    assert "unknown field" in create(job | {"spec": job["spec"] | {"retries": 1}}, "restricted").text
    assert "PodSecurity" in create(built["daemonset"]["DaemonSet"], "restricted").headers["Warning"]


def test_every_daemon_is_scraped_and_no_sidecar_holds_up_training(built):
    monitor = built["monitoring"]["PodMonitor"]["spec"]
    templates = [it for items in built.values() for item in items.values() for it in templates_of(item)]
    daemons = [
        (template["metadata"]["labels"], container)
        for template in templates
        for container in (*template["spec"].get("initContainers", ()), *template["spec"]["containers"])
        if "daemon" in container.get("args", ())
    ]
    assert len(daemons) == 5
    for labels, container in daemons:
        assert monitor["selector"]["matchLabels"].items() <= labels.items()
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        assert f"--metrics=$(POD_IP):{ports[monitor['podMetricsEndpoints'][0]['port']]}" in container["args"]
        assert not {"startupProbe", "readinessProbe"} & set(container)


class Pod:
    """Does a kubelet's part. `node` has the folders that outlive a pod, by host path or claim."""

    def __init__(self, sandbox, template, address, node, secret=None):
        self._sandbox, self._spec, self._address = sandbox, template["spec"], address
        self._volumes = {it["name"]: self._volume(it, node, secret) for it in self._spec["volumes"]}
        self._sidecars = []
        for container in self._spec.get("initContainers", ()):
            if container.get("restartPolicy") == "Always":
                self._sidecars.append(self._start(container))
            else:
                self._start(container).succeeds()

    def serve(self):
        self.main = self._start(*self._spec["containers"]).listens()
        return self

    def train(self, **variables):
        self.main = self._start(*self._spec["containers"], SPIKING, variables | {"PET_NPROC_PER_NODE": "1"})
        return self

    def finish(self):
        self.main.succeeds()
        self.is_live()
        for sidecar in self._sidecars:
            sidecar.stop()

    def is_live(self):
        for container in (*self._spec.get("initContainers", ()), *self._spec["containers"]):
            if probe := container.get("livenessProbe", {}).get("httpGet"):
                (port,) = [it["containerPort"] for it in container["ports"] if it["name"] == probe["port"]]
                assert self._sandbox.fetch(f"http://{self._address}:{port}{probe['path']}").strip() == "ok"

    def _volume(self, volume, node, secret):
        group = self._spec["securityContext"].get("fsGroup", 0)
        if "hostPath" in volume:
            return node.setdefault(volume["hostPath"]["path"], self._sandbox.volume())
        if claim := volume.get("persistentVolumeClaim"):
            return node.setdefault(claim["claimName"], self._sandbox.volume(0o2775, 0, group))
        folder = self._sandbox.volume(0o2755 if "secret" in volume else 0o2777, 0, group)
        for item in volume.get("secret", {}).get("items", ()):
            assert volume["secret"]["secretName"] == secret["metadata"]["name"]
            (folder / item["path"]).write_bytes(b64decode(secret["data"][item["key"]]))
            (folder / item["path"]).chmod(volume["secret"]["defaultMode"])
        return folder

    def _start(self, container, arguments=(), given=None):
        fields = {"status.podIP": self._address, "metadata.labels['batch.kubernetes.io/job-name']": "train"}
        variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        for it in container.get("env", ()):
            variables[it["name"]] = it.get("value") or fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
        variables |= given or {}
        words = [*container.get("command", IMAGE["ENTRYPOINT"]), *container.get("args", ()), *arguments]
        command = [re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], word) for word in words]
        rights = self._spec["securityContext"] | container["securityContext"]
        groups = [
            rights["runAsGroup"],
            *rights.get("supplementalGroups", ()),
            *filter(None, [rights.get("fsGroup")]),
        ]
        mounts = {it["mountPath"]: self._volumes[it["name"]] for it in container["volumeMounts"]}
        confines = rights.get("readOnlyRootFilesystem", False), rights["capabilities"].get("add", ())
        return self._sandbox.start(command, rights["runAsUser"], groups, mounts, variables, *confines)


def test_job_with_a_sidecar(built, sandbox):
    node = {}
    Pod(sandbox, *templates_of(built["job"]["Job"]), "127.0.0.2", node).train().finish()
    assert_spike_is_archived(node["train-vitals"] / "train", ranks=1)


def test_daemonset_serves_another_users_job(built, sandbox):
    node, items = {}, built["daemonset"]
    daemon = Pod(sandbox, *templates_of(items["DaemonSet"]), "127.0.0.2", node).serve()
    Pod(sandbox, *templates_of(items["Job"]), "127.0.0.3", node).train().finish()
    daemon.is_live()
    daemon.main.stop()

    assert node["/run/trainvitals"].stat().st_mode & 0o7777 == 0o3770
    assert_spike_is_archived(node["/var/lib/trainvitals"] / "train", ranks=1)


def test_pytorchjob_forwards_to_its_root(built, sandbox):
    node, items = {}, built["pytorchjob"]
    sandbox.add_host(items["Service"]["metadata"]["name"], "127.0.0.2")
    sandbox.add_host("train-master-0", "127.0.0.1")
    root = Pod(sandbox, *templates_of(items["Deployment"]), "127.0.0.2", node, items["Secret"]).serve()
    # As the Training Operator sets them.
    operator = {"PET_NNODES": "2", "PET_MASTER_ADDR": "train-master-0", "PET_MASTER_PORT": "23456"}
    pods = [
        Pod(sandbox, template, f"127.0.0.{3 + at}", node, items["Secret"]).train(
            PET_NODE_RANK=str(at), **operator
        )
        for at, template in enumerate(templates_of(items["PyTorchJob"]))
    ]
    for pod in pods:
        pod.finish()
    root.is_live()
    root.main.stop()

    assert_spike_is_archived(node["trainvitals-root"] / "train", ranks=2)


def test_images_own_command_passes_its_health_check(sandbox):
    user = int(re.search(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)[1])
    folders = re.findall(rf"install -d -o {user} -g {user} -m (\d+) (\S+)", DOCKERFILE)
    mounts = {path: sandbox.volume(int(mode, 8), user, user) for mode, path in folders}
    compose = yaml.safe_load((ROOT / "deploy/compose/compose.yaml").read_text())["services"]["daemon"]

    def start(command):
        return sandbox.start(command, user, [user], mounts, compose["environment"], compose["read_only"])

    assert start(IMAGE["HEALTHCHECK"]).wait(60) == 1
    daemon = start(IMAGE["ENTRYPOINT"] + IMAGE["CMD"]).listens()
    start(IMAGE["HEALTHCHECK"]).succeeds()
    daemon.stop()
