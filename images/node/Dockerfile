# Node with git and procps, and a Python so that the worker need not borrow one.
# A host has no network, so build on this to add your project's dependencies in /node_modules.
ARG BASE=node:24-slim
FROM ${BASE}

RUN set -eu; missing=; \
    for pair in git:git ps:procps python3:python3 node:nodejs; do \
      command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"; \
    done; \
    if [ -n "$missing" ]; then \
      apt-get update -qq; \
      DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing; \
      rm -rf /var/lib/apt/lists/*; \
    fi

ENV PATH=/node_modules/.bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    NPM_CONFIG_UPDATE_NOTIFIER=false
