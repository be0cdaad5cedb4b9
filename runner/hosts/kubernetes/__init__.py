"""A pod on a Kubernetes cluster. The official client is an extra, and slow to import, so it loads on connecting."""

import os
from collections.abc import Mapping
from typing import Any

from runner.hosts.kubernetes import cluster
from runner.hosts.kubernetes.backend import KubernetesBackend
from runner.hosts.kubernetes.settings import Settings
from runner.hosts.protocol import Choice


def from_choice(choice: Choice) -> KubernetesBackend:
    named = choice.named
    settings = named.settings(Settings) if named else Settings()
    kubeconfig = None
    if named and settings.kubeconfig:
        kubeconfig = os.path.join(os.path.dirname(named.document.name), os.path.expanduser(settings.kubeconfig))
    chosen = {
        "image": choice.image or settings.image,
        "worker_image": settings.worker_image or os.environ.get("REHEARSE_WORKER_IMAGE"),
    }
    return KubernetesBackend(cluster.find(choice.target, kubeconfig), settings.model_copy(update=chosen))


def from_address(address: Mapping[str, Any]) -> KubernetesBackend:
    return KubernetesBackend(cluster.Cluster.from_address(address), Settings())
