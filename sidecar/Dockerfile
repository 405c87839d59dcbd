# Build from the repository's root: docker build --file sidecar/Dockerfile --tag kvsidecar .
# The other targets are `mooncake`, `engine`, and `wheel` for the release workflow. See docs/containers.md.
ARG RUST_IMAGE=rust:1-bookworm
ARG DEBIAN_IMAGE=debian:bookworm-slim
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${RUST_IMAGE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /src
COPY . .
RUN scripts/wheel && /root/.cache/kvsidecar/wheel/bin/pip install --no-compile --target /opt/kvsidecar dist/*.whl


FROM wheel AS build
COPY LICENSE /image/
# The package, `cp` to hand it to an engine, their shared libraries, and the CA roots for tiers behind TLS.
RUN mkdir --mode 1777 /image/tmp /image/shim && mkdir --parents /image/usr/local/bin \
    && cp --recursive --dereference --parents /opt/kvsidecar /bin/cp /etc/ssl/certs/ca-certificates.crt \
        $(ldd /opt/kvsidecar/bin/kvsidecar /bin/cp | grep --only-matching '/[^ :]* ' | sort --unique) /image \
    && ln --symbolic /opt/kvsidecar/bin/kvsidecar /bin/cp /image/usr/local/bin


FROM scratch AS sidecar
COPY --from=build /image /
USER 65532:65532
ENV PATH=/usr/local/bin KVSIDECAR_HTTP=[::]:9470
EXPOSE 9470
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["kvsidecar", "health"]
ENTRYPOINT ["kvsidecar"]
CMD ["serve"]


FROM ${DEBIAN_IMAGE} AS mooncake
ARG MOONCAKE_VERSION=0.3.13.post1
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates ibverbs-providers libcurl4 libibverbs1 libnuma1 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/mooncake \
    && /opt/mooncake/bin/pip install --no-cache-dir --no-deps \
        "mooncake-transfer-engine-non-cuda==${MOONCAKE_VERSION}"
COPY --from=wheel /opt/kvsidecar /opt/kvsidecar
RUN mkdir --mode 1777 /shim
COPY LICENSE /
USER 65532:65532
ENV PATH=/opt/kvsidecar/bin:/opt/mooncake/bin:$PATH KVSIDECAR_HTTP=[::]:9470
EXPOSE 9470
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["kvsidecar", "health"]
ENTRYPOINT ["kvsidecar"]
CMD ["serve"]


# For those who would rather build the package into their engine's image than copy it at each start.
FROM ${ENGINE_IMAGE} AS engine
COPY --from=wheel /opt/kvsidecar /opt/kvsidecar
ENV PYTHONPATH=/opt/kvsidecar${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:/opt/kvsidecar/bin


# The default target.
FROM sidecar
