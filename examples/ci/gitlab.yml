# Include this in .gitlab-ci.yml, and set REHEARSE_SOURCE to a pinned git URL of rehearse, as pip takes it.
# A container cannot run bubblewrap, so --replay and the gates that run commands also need a --host.
rehearse-gate:
  image: python:3.13
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  before_script:
    - python -I -m pip install --quiet "$REHEARSE_SOURCE"
  script:
    - git fetch --quiet --no-tags origin "$CI_MERGE_REQUEST_TARGET_BRANCH_NAME"
    - rehearse gate --base FETCH_HEAD --head "$CI_COMMIT_SHA" --summary gate.md
  artifacts:
    when: always
    paths: [gate.md]
