# Python with git, procps and pytest. A host has no network, so build on this to add your project's dependencies.
ARG BASE=python:3.13-slim
FROM ${BASE}

RUN set -eu; missing=; \
    for pair in git:git ps:procps python:python-is-python3; do \
      command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"; \
    done; \
    if [ -n "$missing" ]; then \
      apt-get update -qq; \
      DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing; \
      rm -rf /var/lib/apt/lists/*; \
    fi; \
    python -m pytest --version 2>/dev/null || python -m pip install --no-cache-dir pytest

# Official images ship no bytecode, and a host's read-only root would have the library compiled on every start.
RUN python -m compileall -q -x '/(test|tests|site-packages)/' "$(python -c 'import os; print(os.path.dirname(os.__file__))')"
