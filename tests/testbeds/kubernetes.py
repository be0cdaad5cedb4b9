"""A private cluster of one node, with RBAC and Pod Security, and no registry. It needs root."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import runner
from tests.backends import Target
from tests.support import ROOT, make_repo, unavailable, wait_for
from tests.testbeds.docker import CACHE, root_file_system

DEBIAN, BUSYBOX = "localhost/testbed/debian:latest", "localhost/testbed/busybox:latest"
PATH = f"{CACHE}/tools/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SHARED = "TESTBED_CLUSTER"  # the state directory and port of a cluster that another process has started
# With these the worker can close its network, and a small machine holds many pods.
SETTINGS = {"image": DEBIAN, "seccomp_profile": "rehearse.json", "requests": {"cpu": "10m", "memory": "16Mi"}}


def write_kubeconfig(path, server, user, authority=None, namespace=None):
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "testbed",
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "user", "namespace": namespace}}],
        "clusters": [{"name": "testbed", "cluster": {"server": server}}],
        "users": [{"name": "user", "user": user}],
    }
    if authority:
        config["clusters"][0]["cluster"]["certificate-authority"] = str(authority)
    path.write_text(json.dumps(config))
    return path


@dataclass(frozen=True)
class Cluster:
    state: Path
    port: int

    @property
    def server(self):
        return f"https://127.0.0.1:{self.port}"

    @property
    def authority(self):
        return self.state / "apiserver.crt"

    def kubectl(self, *args, stdin=""):
        """The output of `kubectl` as the administrator, which must succeed."""
        flags = [f"--kubeconfig={self.state}/admin.json", f"--cache-dir={self.state}/cache"]
        command = ["kubectl", *flags, *map(str, args)]
        done = subprocess.run(
            command, env={"PATH": PATH}, input=stdin, capture_output=True, errors="replace", timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def namespace(self):
        """Make one that enforces `restricted`, and holds the shipped role."""
        name = f"rehearsals-{secrets.token_hex(4)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        made = json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self.kubectl(
            "create", "-n", name, "-f", "-", stdin=f"---\n{made}\n---\n{(ROOT / 'deploy/rbac.yaml').read_text()}"
        )
        token = self.kubectl("create", "token", "rehearse", "-n", name, "--duration=24h")
        path = write_kubeconfig(self.state / f"{name}.kubeconfig", self.server, {"token": token}, self.authority, name)
        return Namespace(self, name, token, path)

    def target(self, namespace=None, **settings):
        """A named host, by default in a new namespace. A setting of None takes the product's default."""
        entry = {"host": "kubernetes://", "kubeconfig": (namespace or self.namespace()).kubeconfig, **SETTINGS}
        config = self.state / f"hosts-{secrets.token_hex(4)}.json"
        config.write_text(json.dumps({"hosts": {"cluster": {**entry, **settings}}}, default=str))
        return Target("cluster", env={"REHEARSE_CONFIG": str(config), "REHEARSE_WORKER_IMAGE": DEBIAN})


@dataclass(frozen=True)
class Namespace:
    cluster: Cluster
    name: str
    token: str  # it has no rights but those of the shipped role
    kubeconfig: Path

    def kubectl(self, *args, stdin=""):
        return self.cluster.kubectl("--namespace", self.name, *args, stdin=stdin)

    def create(self, *objects):
        self.kubectl("create", "--filename=-", stdin="".join(map(json.dumps, objects)))

    def objects(self, kinds="jobs,pods,networkpolicies"):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]


@contextlib.contextmanager
def running_cluster():
    needed = ("kubelet", "kube-apiserver", "kubectl", "etcd", "containerd", "ip", "openssl", "/usr/lib/cni/bridge")
    if os.getuid() != 0 or not all(shutil.which(name, path=PATH) for name in needed):
        unavailable(f"a private cluster needs root and {', '.join(needed)}")
    layers = [root_file_system(name) for name in ("busybox", "debian")]
    with tempfile.TemporaryDirectory(prefix="cluster-") as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        state, admin = Path(folder), {"token": secrets.token_hex(16)}
        cluster = Cluster(state, listener.getsockname()[1])
        (state / "tokens.csv").write_text(f"{admin['token']},admin,admin,system:masters\n")
        write_kubeconfig(state / "admin.json", cluster.server, admin, cluster.authority)
        write_kubeconfig(state / "inside.json", "https://127.0.0.1:6443", admin, cluster.authority)
        command = [
            *("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"),
            *(sys.executable, "-I", Path(__file__).with_name("kubernetes_node.py"), str(listener.fileno()), *layers),
        ]
        with open(state / "node.log", "wb") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [listener.fileno()]}
            node = subprocess.Popen(command, cwd=state, env={"PATH": PATH}, start_new_session=True, **streams)
        try:
            wait_for(lambda: node.poll() is not None or (state / "ready").exists(), 240)
            if node.poll() is not None:
                logs = (f"{path.name}: {path.read_text()[-600:]}" for path in state.glob("*.log"))
                unavailable("a cluster cannot run here:\n" + "\n".join(logs))
            yield cluster
        finally:
            node.stdin.close()
            node.wait(60)
            _remove_cgroups(state / "containers")


def _remove_cgroups(listed):
    for container in listed.read_text().split() if listed.exists() else []:
        for pattern in (f"k8s.io/{container}", f"*/k8s.io/{container}"):
            for group in Path("/sys/fs/cgroup").glob(pattern):
                with contextlib.suppress(OSError):
                    group.rmdir()


@pytest.fixture(autouse=True)
def no_default_cluster(monkeypatch):
    """No test may use the machine's own kubeconfig, or the account of a pod that it runs in."""
    monkeypatch.setenv("KUBECONFIG", "/nonexistent/kubeconfig")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="session")
def kubernetes_cluster():
    if shared := os.environ.get(SHARED):
        state, _, port = shared.rpartition(":")
        yield Cluster(Path(state), int(port))
    else:
        with running_cluster() as cluster:
            yield cluster


@pytest.fixture(scope="session")
def kubernetes_target(kubernetes_cluster):
    """In a namespace for this process alone, so that its `reap` takes no other's orphans."""
    return kubernetes_cluster.target()


@pytest.fixture
def kubernetes_namespace(kubernetes_cluster):
    return kubernetes_cluster.namespace()


@pytest.fixture
def kubernetes_host(kubernetes_namespace, monkeypatch):
    """Configures a host in that namespace, with the given settings, and returns its name."""

    def configure(**settings):
        target = kubernetes_namespace.cluster.target(kubernetes_namespace, **settings)
        for name, value in target.env.items():
            monkeypatch.setenv(name, value)
        return target.host

    return configure


@pytest.fixture
def kubernetes_rehearsal(kubernetes_host, tmp_path):
    """Makes a Rehearsal with no proof, and so one pod. Its other keywords are the host's settings."""
    repo = make_repo(tmp_path / "repo", {"a.txt": "a\n"})

    def make(*, limits=None, waive=(), **settings):
        policy = tmp_path / "policy.json"
        policy.write_text(json.dumps({"allow": ["Read", "Bash"], "limits": limits}))
        return runner.Rehearsal(repo, write="a.txt", policy=policy, host=kubernetes_host(**settings), waive=waive)

    return make
