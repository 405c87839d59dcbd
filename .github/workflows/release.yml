# For a tag such as v0.2.0: the wheels, the images and the chart, as the files of a draft release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, machine: x86_64}
          - {runner: ubuntu-24.04-arm, machine: aarch64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      MACHINE: ${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the wheel and the images
        run: |
          version="${GITHUB_REF_NAME#v}"
          docker build --file sidecar/Dockerfile --target wheel --tag wheel .
          docker cp "$(docker create wheel):/src/dist" .
          docker build --file sidecar/Dockerfile --tag "kvsidecar:$version" .
          docker build --file sidecar/Dockerfile --target mooncake --tag "kvsidecar-mooncake:$version" .
          for image in kvsidecar kvsidecar-mooncake; do
            docker save "$image:$version" | gzip >"dist/$image-$version-$MACHINE.tar.gz"
          done
      - name: Check them
        run: |
          version="${GITHUB_REF_NAME#v}"
          test "$(docker run --rm "kvsidecar:$version" --version)" = "kvsidecar $version"
          pipx run auditwheel repair --only-plat --plat "manylinux_2_28_$MACHINE" --wheel-dir "$RUNNER_TEMP" dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.machine }}
          path: dist

  release:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Add the chart, and draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          version="${GITHUB_REF_NAME#v}"
          helm package examples/chart --version "$version" --app-version "$version" --destination dist
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --title "kvsidecar $version" dist/*
