"""Inspect's own conformance suite. None of its checks uses the network."""

import os

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from runner.agents.inspect_sandbox import RehearseConfig, RehearseSandbox

pytestmark = pytest.mark.anyio

_ONE_USER = "a rehearsal has one user, with no privileges"
_MODE_BITS = "in the workspace the policy and the ledger govern the file tools, and mode bits do not"
GAPS = {
    "test_exec_as_user": _ONE_USER,
    "test_read_file_as_user": _ONE_USER,
    "test_write_file_as_user": _ONE_USER,
    "test_read_file_not_allowed": _MODE_BITS,
    "test_write_text_file_without_permissions": _MODE_BITS,
    "test_write_binary_file_without_permissions": _MODE_BITS,
}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REHEARSE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("REHEARSE_CONFIG", os.devnull)
        environments = await RehearseSandbox.sample_init("self-check", RehearseConfig(host="local"), {})
    yield environments["default"]
    receipt = await environments["default"].finish()
    assert (receipt.exit_code, receipt.residue.status) == (0, "clean")


@pytest.fixture
def sandbox_env(request, shared):
    if gap := GAPS.get(request.node.originalname):
        expected = SandboxUserUnsupportedError if gap == _ONE_USER else AssertionError
        request.applymarker(pytest.mark.xfail(reason=gap, strict=True, raises=expected))
    return shared
