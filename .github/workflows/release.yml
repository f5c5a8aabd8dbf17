# A version tag builds the wheel, tries it away from the checkout, and drafts a release with it.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: |
          grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          test "$(jq -r .version server.json)" = "${GITHUB_REF_NAME#v}"
      - name: Name the registry entry after this repository's owner
        run: |
          mkdir dist
          sed "s/OWNER/$GITHUB_REPOSITORY_OWNER/" server.json > dist/server.json
          # The registry looks for this in the wheel's description, as proof of who owns it.
          echo "<!-- mcp-name: $(jq -r .name dist/server.json) -->" >> README.md
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
      - name: Run the demo from the wheel
        run: |
          python3 -m venv "$RUNNER_TEMP/try"
          "$RUNNER_TEMP/try/bin/pip" install dist/*.whl
          cd "$RUNNER_TEMP" && try/bin/takeback demo
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  release:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
