- id: rehearse-gate
  name: rehearse gate (staged)
  description: The staged change must be exactly a rehearsed one.
  entry: rehearse gate --pre-commit --staged
  args: [--base=HEAD]
  language: python
  stages: [pre-commit]
  always_run: true
  pass_filenames: false

- id: rehearse-gate-push
  name: rehearse gate (branch)
  description: The whole branch must pass the gates.
  entry: rehearse gate --pre-commit
  args: [--base=origin/HEAD]
  language: python
  stages: [pre-push]
  always_run: true
  pass_filenames: false
