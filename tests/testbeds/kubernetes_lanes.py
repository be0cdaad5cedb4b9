"""Runs the tests that use the cluster several at a time, and reports each as if it had run here.

A kubelet looks at its containers once a second, so even a pod that does nothing takes four or five seconds, nearly all
of them idle. A second pytest therefore runs these tests in LANES processes, on one cluster that this process starts.
With `-s` or `--pdb`, or when only one is selected, they run here as any other test does.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict

import pytest

LANES = 5
_GROUP = "kubernetes"
_REPORTS = "TESTBED_REPORTS"  # the file to which the second pytest writes


def pytest_configure(config):
    if path := os.environ.get(_REPORTS):
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(Writer(config, path))
    elif config.getoption("capture") != "no" and not config.getoption("usepdb"):
        config.pluginmanager.register(Reader(config))


def _uses_cluster(item):
    return any(mark.args == (_GROUP,) for mark in item.iter_markers("xdist_group"))


def _name(item):
    return item.nodeid.removesuffix(f"@{_GROUP}")


class Writer:
    def __init__(self, config, path):
        self._config, self._path = config, path

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with open(self._path, "a") as file:
            file.write(json.dumps({key: value for key, value in data.items() if key != "node"}, default=str) + "\n")


class Reader:
    def __init__(self, config):
        self._config, self._resources = config, contextlib.ExitStack()
        self._reports, self._left, self._process = defaultdict(list), None, None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not _uses_cluster(item):
            return None
        if self._left is None:
            self._start([_name(each) for each in item.session.items if _uses_cluster(each)])
        if not self._process:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports_of(item):
            report.nodeid = item.nodeid
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # what the last test to run here kept for this one
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        self._left.discard(_name(item))
        if not self._left:
            self._resources.close()
        return True

    def pytest_sessionfinish(self):
        self._resources.close()

    def _start(self, names):
        from tests.testbeds.kubernetes import SHARED, running_cluster  # after pytest has loaded it as a plugin

        self._left = set(names)
        if len(names) == 1:
            return
        try:
            cluster = self._resources.enter_context(running_cluster())
        except (Exception, pytest.skip.Exception, pytest.fail.Exception):
            return  # the fixture will meet the same fault, where pytest can report it
        self._log, reports = cluster.state / "lanes.txt", cluster.state / "reports.jsonl"
        reports.touch()
        self._lines = self._resources.enter_context(reports.open("rb"))
        command = [
            *("setpriv", "--pdeathsig", "INT", sys.executable, "-m", "pytest", "-p", "no:cacheprovider"),
            *(f"--numprocesses={min(LANES, len(names))}", "--dist=load", "--maxschedchunk=1"),
            *(f"--basetemp={cluster.state}/tmp", f"--tb={self._config.getoption('tbstyle')}", *names),
        ]
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        env |= {SHARED: f"{cluster.state}:{cluster.port}", _REPORTS: str(reports)}
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(command, cwd=self._config.rootpath, env=env, process_group=0, **streams)
        self._resources.callback(self._stop)

    def _stop(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._left else 10)
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _reports_of(self, item):
        found = self._reports[_name(item)]
        try:
            while not found or found[-1].when in ("setup", "call"):
                ended, line = self._process.poll() is not None, self._lines.readline()
                if line.endswith(b"\n"):
                    report = self._config.hook.pytest_report_from_serializable(
                        config=self._config, data=json.loads(line)
                    )
                    if isinstance(report.longrepr, list):  # a skip's is a tuple, which JSON lacks
                        report.longrepr = tuple(report.longrepr)
                    self._reports[report.nodeid].append(report)
                elif ended:
                    pytest.fail("its process ended without running it")
                else:
                    self._lines.seek(-len(line), os.SEEK_CUR)
                    time.sleep(0.1)
        except pytest.fail.Exception as error:  # pytest-timeout raises it too
            said = f"{error}\n{self._log.read_text()[-3000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", said, "call")]
        return found
