# Copy to .github/workflows/privacy.yml. A failed or inconclusive rule turns the job red.
name: privacy
on: pull_request
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version: "3.15"}  # or "3.14" for cluster=
      # requirements.txt pins torch and fedmm-audit, by a wheel or a git URL.
      - run: pip install -r requirements.txt
      - run: fedmm-audit scenario=own_parts.yaml gate=own_policy.yaml out=audit
      - if: always() && hashFiles('audit/gate.md') != ''
        run: cat audit/gate.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with: {name: privacy-audit, path: audit}
