"""The benchmark's checks can fail."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.batch import audit, resources, results
from benchmarks.batch_controller import Command, Sample
from runner import run_batch
from tests.support import transcript, wait_for, write

STEADY = Sample(finished=0, peak=80, helpers=30, hosts=500, descriptors=50, load=1)


def missed(figures):
    return {figure.case: figure.value for figure in figures if figure.missed}


def test_lost_and_doubled_results_are_counted(batch):
    batch.write(*({"name": f"e{n}", "command": f"echo ENTRY = {n} > answer"} for n in range(3)))
    run_batch(batch.file, out=batch.out)
    assert missed(results(batch.out, 3)) == {}
    shutil.copytree(batch.out / "runs/e0", batch.out / "earlier/e0/1")
    (batch.out / "reports/e1.html").unlink()
    write(batch.out, {"runs/e2/patch.diff": "+ENTRY = 0\n"})
    assert missed(results(batch.out, 4)) == {"Results lost": 3, "Results doubled": 1}


def test_a_host_that_is_still_there_is_counted(batch, local_target):
    batch.write({"name": "a", "command": "exec sleep 600"})
    with batch.start() as process:
        try:
            wait_for(lambda: transcript(batch.out / "runs/a", "intent"))
            assert audit(local_target, batch.out, leases=0).value == 1
        finally:
            process.terminate()
    assert [audit(local_target, batch.out, leases).missed for leases in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("late", "usage", "expected"),
    [
        ({}, {}, {}),
        ({"helpers": 221}, {}, {"Peak memory: controller, all processes": 301}),
        ({}, {"peak": 86}, {"Memory growth in the second half": 6}),
        ({"descriptors": 63}, {}, {"Descriptor growth in the second half": 13}),
        ({}, {"left_open": 1}, {"Descriptors left open at exit": 1}),
    ],
)
def test_size_and_growth_are_judged(late, usage, expected):
    samples = [STEADY, replace(STEADY, finished=50), replace(STEADY, finished=100, **late)]
    resumed = Command(usage={"peak": 80, "left_open": 0, **usage}, samples=samples)
    assert missed(resources(Command(), resumed, jobs=4)) == expected
