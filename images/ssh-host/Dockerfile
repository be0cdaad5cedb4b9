# An SSH rehearsal host: OpenSSH on port 2222, run by an ordinary user, with bubblewrap, Python, git and pytest.
# Commands have no network, so build on this to add your project's dependencies.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# The package makes host keys, which must not be shared by everyone who has the image.
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      bubblewrap git openssh-server procps python-is-python3 python3 python3-pytest \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
 && useradd --create-home --shell /bin/sh --password '*' rehearse \
 && install -d -m 1777 /run/rehearse \
 && install -d -o rehearse /keys/host \
 && install -d /keys/client

COPY sshd_config /etc/ssh/sshd_config
COPY start /usr/local/bin/start
USER rehearse
HEALTHCHECK --interval=2s CMD ["bash", "-c", "read -r -t 2 < /dev/tcp/127.0.0.1/2222"]
CMD ["start"]
