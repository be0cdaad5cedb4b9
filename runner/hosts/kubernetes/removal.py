"""Finding what carries a label in a namespace, and removing it."""

import time

from runner.hosts.kubernetes import manifests, status
from runner.hosts.kubernetes.api import Api, Object
from runner.hosts.protocol import Remnant
from runner.worker.label import Label

_PATIENCE = 60  # seconds for a node to confirm that a pod has stopped
_SETTLE = 10  # that a healthy pod takes to start or to go, at most
_SLACK = 60  # between a label's making and its Job's


def survey(api: Api) -> list[Remnant]:
    """Owners are listed first: what one of them makes meanwhile is then still seen."""
    found = []
    for resource in ("jobs", "pods", "networkpolicies"):
        for each in api.items(resource, labelSelector=manifests.HOST):
            if label := _label(each):
                found.append(_remnant(resource, each, label))
    return found


def destroy(api: Api, label: Label) -> None:
    """A pod that will not go is no error here, and is never forced: the survey that follows reports it."""
    selector, deadline = manifests.selector(label), time.monotonic() + _PATIENCE

    def delete(resource: str) -> tuple[set[str], str]:
        page = api.page(resource, labelSelector=selector)
        ours = [each for each in page["items"] if _label(each) == label]
        for each in ours:
            if "deletionTimestamp" not in each["metadata"]:
                api.delete(resource, each)
        return {each["metadata"]["uid"] for each in ours}, page["metadata"]["resourceVersion"]

    delete("jobs")
    while True:
        pods, since = delete("pods")
        if not pods:
            break
        if time.monotonic() > deadline:
            return  # its NetworkPolicy stays with it
        for change, pod in api.changes(api.watch("pods", since, 5, labelSelector=selector)):
            pods -= {pod["metadata"]["uid"]} if change == "DELETED" else set()
            if not pods:
                break
        else:
            time.sleep(0.2)
    delete("networkpolicies")


def _label(found: Object) -> Label | None:
    return Label.parse(found["metadata"].get("annotations", {}).get(manifests.HOST, ""))


def _remnant(resource: str, found: Object, label: Label) -> Remnant:
    metadata, state = found["metadata"], found.get("status", {})
    if resource == "networkpolicies":
        return Remnant(label, "network", f"policy {metadata['name']}")
    if resource == "jobs":
        detail, serving = f"job {metadata['name']}", False
        starting = not any(state.get(key) for key in ("active", "succeeded", "failed", "terminating", "conditions"))
    else:
        detail, serving = f"{metadata['name']} ({state.get('phase')})", status.serving(found)
        starting = state.get("phase") == "Pending"
    wait = metadata["annotations"].get(manifests.WAIT, "")
    grace = int(wait) + _SLACK if starting and wait.isdecimal() and "deletionTimestamp" not in metadata else 0
    return Remnant(label, "pod", detail, serving, grace, _SETTLE)
