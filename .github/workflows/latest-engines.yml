# Finds out within a day when a new release of an engine breaks its module.
name: latest engines

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CARGO_PROFILE_RELEASE_OPT_LEVEL: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - name: Test the engine modules on the newest releases
        # The set-up installs system libraries, which takes root.
        run: sudo --preserve-env env "PATH=$RUNNER_TEMP/bin:$PATH" "HOME=$HOME" scripts/test-latest
