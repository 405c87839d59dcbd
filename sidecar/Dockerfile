# Build from the repository's root: docker build --file sidecar/Dockerfile --tag kvsidecar .
# The other targets are `mooncake` and `engine`. See docs/containers.md.
ARG RUST_IMAGE=rust:1-bookworm
ARG DEBIAN_IMAGE=debian:bookworm-slim
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package kvsidecar && install -s target/release/kvsidecar /usr/local/bin
# All that the sidecar reads: its shared libraries, and the CA roots for tiers behind TLS.
RUN mkdir /image && mkdir --mode 1777 /image/tmp \
    && cp --dereference --parents /usr/local/bin/kvsidecar /etc/ssl/certs/ca-certificates.crt \
        $(ldd /usr/local/bin/kvsidecar | grep --only-matching '/[^ ]*') /image \
    && cp LICENSE /image


FROM scratch AS sidecar
COPY --from=build /image /
USER 65532:65532
ENV PATH=/usr/local/bin KVSIDECAR_HTTP=0.0.0.0:9470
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
COPY --from=build /usr/local/bin/kvsidecar /usr/local/bin/
COPY LICENSE /
USER 65532:65532
ENV PATH=/opt/mooncake/bin:$PATH KVSIDECAR_HTTP=0.0.0.0:9470
EXPOSE 9470
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["kvsidecar", "health"]
ENTRYPOINT ["kvsidecar"]
CMD ["serve"]


FROM build AS shim
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip \
    && pip install --target /opt/kvsidecar .

# Some engines' images have no pip, so the package goes on the path from a folder of its own.
FROM ${ENGINE_IMAGE} AS engine
COPY --from=shim /opt/kvsidecar /opt/kvsidecar
ENV PYTHONPATH=/opt/kvsidecar${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:/opt/kvsidecar/bin


# The default target.
FROM sidecar
