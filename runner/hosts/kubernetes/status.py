"""What a pod's status means."""

from typing import Any

from runner.hosts.kubernetes.manifests import PREPARE, WORKER

Pod = dict[str, Any]

_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError")
_HARMLESS_VOLUMES = {"emptyDir", "configMap", "downwardAPI"}
_PULL_THROTTLES = ("qps exceeded", "toomanyrequests", "too many requests")


def container(pod: Pod, name: str) -> dict[str, Any]:
    status = pod.get("status", {})
    listed = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    return next((each for each in listed if each["name"] == name), {})


def state(pod: Pod, name: str, which: str) -> dict[str, Any]:
    """`which` is waiting, running or terminated. Empty unless the container is in that state."""
    return dict(container(pod, name).get("state", {}).get(which) or {})


def serving(pod: Pod) -> bool:
    return bool(state(pod, WORKER, "running")) and not finished(pod)


def finished(pod: Pod) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def digest(pod: Pod) -> str | None:
    return str(container(pod, WORKER).get("imageID", "")).rpartition("@")[2].rpartition("/")[2] or None


def added_mounts(pod: Pod) -> list[str]:
    """Where an admission webhook has given the worker a volume that may hold credentials, or outlast the pod."""
    harmless = {each["name"] for each in pod["spec"]["volumes"] if each.keys() & _HARMLESS_VOLUMES}
    worker = next(each for each in pod["spec"]["containers"] if each["name"] == WORKER)
    return [mount["mountPath"] for mount in worker["volumeMounts"] if mount["name"] not in harmless]


def obstacle(pod: Pod) -> tuple[str, bool]:
    """What keeps it from starting, if anything is known to, and whether waiting is pointless."""
    if (scheduled := _condition(pod, "PodScheduled")).get("status") == "False":  # an autoscaler may add a node
        return f"the pod cannot be scheduled: {_said(scheduled)}", False
    for name in (PREPARE, WORKER):
        waiting = state(pod, name, "waiting")
        if waiting.get("reason") in _PULL_FAULTS:
            throttled = any(words in _said(waiting).lower() for words in _PULL_THROTTLES)
            return f"cannot pull {container(pod, name).get('image')}: {_said(waiting)}", not throttled
        if waiting.get("reason", "").endswith("Error"):
            return f"the pod's container cannot be made: {_said(waiting)}", True
    return "", False


def failed_to_prepare(pod: Pod) -> str:
    """The last words of a Python that is missing or will not do."""
    ended = state(pod, PREPARE, "terminated")
    if ended.get("exitCode") in (None, 0, 137) or _disturbance(pod):
        return ""
    return _said(ended).splitlines()[-1]


def ending(pod: Pod) -> str:
    """Why it has ended or is ending. Empty if it is not."""
    if disturbance := _disturbance(pod):
        return disturbance
    ended = state(pod, WORKER, "terminated")
    if (prepared := state(pod, PREPARE, "terminated")).get("exitCode"):
        ended = prepared
    # The reason alone may be that of a command, which the worker outlived.
    if (ended.get("reason"), ended.get("exitCode")) == ("OOMKilled", 137):
        return "the pod ran out of memory; its files count towards the policy's `limits.memory`"
    if pod["metadata"].get("deletionGracePeriodSeconds") or ("deletionTimestamp" in pod["metadata"] and not ended):
        return "the pod was deleted from outside"
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return f"the pod's container cannot start: {_said(ended)}"
    if ended.get("exitCode") == 137:  # a runtime may see the exit before it sees the kernel's reason
        return "the pod was killed on its node, perhaps because it ran out of memory"
    if ended:
        return f"the pod exited with status {ended.get('exitCode')}"
    return "the pod ended" if finished(pod) else ""


def _disturbance(pod: Pod) -> str:
    status, disruption = pod.get("status", {}), _condition(pod, "DisruptionTarget")
    if status.get("reason") == "Evicted":
        return f"the pod was evicted: {_said(status)}"
    if disruption.get("status") == "True":
        return f"the pod was evicted: {_said(disruption)}"
    return f"the node ended the pod: {_said(status)}" if finished(pod) and status.get("reason") else ""


def _condition(pod: Pod, kind: str) -> dict[str, Any]:
    return next((each for each in pod.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def _said(part: dict[str, Any]) -> str:
    return str(part.get("message") or "").strip()[-1000:] or str(part.get("reason") or "no reason is given")
