defaults: {repo: repository}
rehearsals:
  - {name: one, command: sh check.sh}
