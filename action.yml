name: rehearse gate
description: Check a pull request against its recorded rehearsals.
inputs:
  base:
    description: The commit that the change will join. Rules come from it.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
  head:
    description: The change.
    default: ${{ github.event.pull_request.head.sha || github.sha }}
  replay:
    description: Whether to replay the runs too.
    default: "false"
  only:
    description: Gates to run, separated by spaces. By default, all that apply.
    default: ""
  allow-network:
    description: Servers that a replay may reach besides those in the base's policy, separated by spaces.
    default: ""
runs:
  using: composite
  steps:
    - name: Install rehearse and bubblewrap
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/action-install"'
    - name: Gate
      shell: bash
      env:
        BASE: ${{ inputs.base }}
        HEAD: ${{ inputs.head }}
        REPLAY: ${{ inputs.replay }}
        ONLY: ${{ inputs.only }}
        ALLOW_NETWORK: ${{ inputs.allow-network }}
      run: 'REHEARSE="$RUNNER_TEMP/rehearse/bin/rehearse" "$GITHUB_ACTION_PATH/scripts/action-gate"'
