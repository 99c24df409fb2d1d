# Compares a pull request with its merge base, and writes the verdicts to the job's summary.
# This runs a fork's code. Keep it on `pull_request`, with no secret and no permission to write.
name: Performance review

on: pull_request

permissions:
  contents: read

concurrency:
  group: performance-review-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r benchmarks/requirements.txt
      - name: Compare with the merge base
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          old=$(git merge-base "$BASE" HEAD)
          sparse-compile compare "$old" HEAD --format markdown >> "$GITHUB_STEP_SUMMARY"
