# A container for each host, reached over SSH. From the repository's root:
#
#   docker build --tag rehearse-ssh-host images/ssh-host
#   REHEARSE_CONFIG=examples/disposable-host/config.yaml rehearse doctor --host disposable
hosts:
  disposable:
    host: ssh
    ssh_config: ssh_config
    create: ./machine create rehearse-ssh-host ~/.ssh/id_ed25519.pub
    destroy: ./machine destroy
    list: ./machine list
    timeout: 60
