"""The hosts that the conformance suite runs on. A backend joins it with a name here and a `<name>_target` fixture."""

from contextlib import closing
from dataclasses import dataclass, field

from runner.hosts import backends

NAMES = ["local", "docker", "ssh", "kubernetes"]


@dataclass(frozen=True)
class Target:
    """Commands there find bash, git, procps, and a `python` that has pytest."""

    host: str
    image: str | None = None
    ssh_config: str | None = None
    waive: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # for the controller
    gaps: dict[str, str] = field(default_factory=dict)  # a test's name: why this backend cannot pass it

    @property
    def arguments(self):
        return {"host": self.host, "image": self.image, "ssh_config": self.ssh_config, "waive": self.waive}

    @property
    def flags(self):
        pairs = [("--host", self.host), ("--image", self.image), ("--ssh-config", self.ssh_config)]
        pairs += [("--waive", name) for name in self.waive]
        return [word for pair in pairs if pair[1] for word in pair]

    def remnants(self, run):
        """What carries that run's label, seen from outside."""
        with self._backend() as backend:
            return [remnant for remnant in backend.survey() if remnant.label.run == run]

    def destroy(self, run):
        """Kill that run's hosts behind its controller's back."""
        with self._backend() as backend:
            for label in {remnant.label for remnant in self.remnants(run)}:
                backend.destroy(label)

    def _backend(self):
        return closing(backends.choose(self.host, image=self.image, ssh_config=self.ssh_config))
