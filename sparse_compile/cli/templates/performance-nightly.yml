# Measures the default branch each night, and publishes the site to GitHub Pages.
name: Performance nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: performance-nightly

jobs:
  measure:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    outputs:
      outcome: ${{ steps.run.outcome }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r benchmarks/requirements.txt
      - name: Keep the records from night to night
        uses: actions/cache@v4
        with:
          path: .asv/results
          key: records-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: records-
      - name: Measure
        id: run
        continue-on-error: true # a failed case belongs on the site
        run: asv run 'HEAD^!' -a rounds=3
      - name: Write the site
        run: asv publish --html-dir "$RUNNER_TEMP/site"
      - uses: actions/upload-pages-artifact@v4
        with:
          path: ${{ runner.temp }}/site

  # Only this job may write, and it runs none of the project's code.
  deploy:
    needs: measure
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
      - name: Fail if a case did
        if: needs.measure.outputs.outcome != 'success'
        run: exit 1
