# Copy to .github/workflows/rehearse.yml, and name the repository and commit that you take rehearse from.
name: rehearse
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: OWNER/rehearse@COMMIT
        with:
          replay: "true"
