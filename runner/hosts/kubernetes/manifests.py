"""What the cluster is asked for. All of it meets the `restricted` Pod Security level."""

import math
import time
from pathlib import Path
from typing import Any

from runner.hosts.docker.container import NOBODY, PLACES
from runner.hosts.kubernetes.settings import Settings
from runner.hosts.protocol import Spec
from runner.worker import boot, portable
from runner.worker.label import Label

HOST = "rehearse.host"  # as a label it holds Label.name; as an annotation, Label.text, which no label could
WAIT = "rehearse.wait"  # an annotation: the seconds that the pod was given to start
WORKER, PREPARE = "worker", "prepare"

_BORROWED = "/.rehearse"
_PAGE = 1 << 16  # the largest that a node may have
_OWNED = ("workspace", "home")
_MAKE_OWNED = f"import os;[os.makedirs(f'/.places/{{name}}/own',0o755,True) for name in {_OWNED}]"


def selector(label: Label) -> str:
    return f"{HOST}={label.name}"


def job(spec: Spec, settings: Settings, image: str, donor: str | None) -> dict[str, Any]:
    """A bare pod would stay for ever once it had ended. A Job is collected, and takes its pod along."""
    label, user = spec.label, settings.user or NOBODY.uid
    deadline = max(1, math.ceil(label.expires - time.time()))
    seccomp = {"type": "Localhost", "localhostProfile": settings.seccomp_profile}
    # Less than all the memory, so that filling one fails the command and does not kill the worker.
    # In whole pages: the kernel would round up, and the kubelet evicts a pod whose volume is over its limit.
    in_memory = {"medium": "Memory", "sizeLimit": str(max(1, spec.limits.memory * 2 // 3 // _PAGE) * _PAGE)}
    pod = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": deadline,
        "terminationGracePeriodSeconds": 1,  # 0 would make every deletion a forced one
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "hostname": "localhost",  # any other name resolves to the pod's address, which a closed network lacks
        "runtimeClassName": settings.runtime_class,
        "nodeSelector": {"kubernetes.io/os": "linux", **settings.node_selector},
        "tolerations": [each.model_dump(by_alias=True, exclude_none=True) for each in settings.tolerations],
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": user,
            "seccompProfile": seccomp if settings.seccomp_profile else {"type": "RuntimeDefault"},
        },
        "volumes": [
            *({"name": name, "emptyDir": in_memory} for name in (*PLACES, "shm")),
            *([{"name": "python", "emptyDir": {}}] if donor else []),
        ],
        "initContainers": [{**_container(spec, settings), **_prepare(image, donor)}],
        "containers": [{**_container(spec, settings), **_worker(label, user, image, donor)}],
    }
    marks = _marks(label)
    marks["annotations"][WAIT] = str(math.ceil(settings.wait))
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": label.name, **marks},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": deadline,
            "ttlSecondsAfterFinished": 0,
            "template": {"metadata": marks, "spec": pod},
        },
    }


def network_policy(label: Label, pod: dict[str, Any]) -> dict[str, Any]:
    """The pod owns it. Owned by the Job, it would be collected while the pod was still being stopped."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": owner["name"], "ownerReferences": [owner], **_marks(label)},
        "spec": {"podSelector": {"matchLabels": {HOST: label.name}}, "policyTypes": ["Ingress", "Egress"]},
    }


def millicores(spec: Spec) -> int:
    return max(10, round(spec.limits.cpus * 1000))


def _marks(label: Label) -> dict[str, dict[str, str]]:
    return {"labels": {HOST: label.name, "app.kubernetes.io/managed-by": "rehearse"}, "annotations": {HOST: label.text}}


def _container(spec: Spec, settings: Settings) -> dict[str, Any]:
    limits = {"cpu": f"{millicores(spec)}m", "memory": str(spec.limits.memory)}
    requests = {**limits, "cpu": f"{min(250, millicores(spec))}m", **settings.requests.model_dump(exclude_none=True)}
    return {
        "imagePullPolicy": settings.pull_policy,
        "workingDir": "/",
        "resources": {"limits": limits, "requests": requests},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }


def _prepare(image: str, donor: str | None) -> dict[str, Any]:
    """A volume's top belongs to root, which git and tar object to. So the user makes a directory in it, to be mounted.

    It also finds whether the image's Python can run the worker, or else copies the donor's.
    """
    code = [f"{portable.CHECK};{_MAKE_OWNED}"]
    mounts = [{"name": name, "mountPath": f"/.places/{name}"} for name in _OWNED]
    if donor:
        source = Path(portable.__file__).read_text("utf-8").replace("$", "$$")  # the kubelet expands $(NAME)
        code = [f"{code[0]};exec(sys.argv.pop())", _BORROWED, source]
        mounts.append({"name": "python", "mountPath": _BORROWED})
    return {
        "name": PREPARE,
        "image": donor or image,
        "command": ["python3", "-I", "-S", "-c", *code],
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _worker(label: Label, user: int, image: str, donor: str | None) -> dict[str, Any]:
    env = dict.fromkeys(("USER", "LOGNAME"), NOBODY.name if user == NOBODY.uid else "rehearse")
    mounts: list[dict[str, Any]] = [
        {"name": name, "mountPath": path, "subPath": "own" if name in _OWNED else ""}
        for name, path in {**PLACES, "shm": "/dev/shm"}.items()
    ]
    if donor:
        # The copy's loader is told its own path, so commands can keep the image's, which cannot be read from here.
        env.update({name: value for name, value in portable.ENVIRONMENT.items() if name != "LD_LIBRARY_PATH"})
        mounts.append({"name": "python", "mountPath": _BORROWED, "readOnly": True})
    return {
        "name": WORKER,
        "image": image,
        "command": [*(portable.command(_BORROWED) if donor else ["python3"]), "-X", "utf8", *boot.FLAGS, label.text],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": mounts,
        "stdin": True,
        "stdinOnce": True,  # so the worker sees the end of its input when the controller goes
    }
