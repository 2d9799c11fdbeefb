# docker build -t moed .                                 runs on a GPU, or without one
# docker build -t moed:cpu --build-arg VARIANT=cpu .     needs no CUDA to build
ARG VARIANT=cuda
ARG BASE_IMAGE=debian:12-slim
ARG CUDA_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu22.04

FROM ${CUDA_IMAGE} AS toolkit

FROM ${BASE_IMAGE} AS tools-cpu
COPY scripts/common.sh /src/scripts/
RUN bash -c 'source /src/scripts/common.sh && install_packages "${build_packages[@]}" ccache dpkg-dev file'
ENV MOED_CUDA=OFF

FROM tools-cpu AS tools-cuda
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
# The packages carry the runtime's licence, which NVIDIA's image keeps outside that folder.
RUN --mount=type=bind,from=toolkit,target=/toolkit \
    find /toolkit/usr -path '*/share/doc/cuda-cudart-*' -prune -exec cp -r {} /usr/share/doc/ \;
ENV MOED_CUDA=ON PATH=/usr/local/cuda/bin:$PATH

FROM tools-${VARIANT} AS build
# Such as "90a", to build faster than for the default list.
ARG CUDA_ARCHITECTURES
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    cmake -S . -B build -G Ninja -DMOED_TESTS=OFF -DMOED_BENCH=OFF -DMOED_CUDA="$MOED_CUDA" \
        ${CUDA_ARCHITECTURES:+"-DMOED_CUDA_ARCHITECTURES=$CUDA_ARCHITECTURES"} \
    && cmake --build build --parallel "$(nproc)" --target moed moectl \
    && cpack --config build/CPackConfig.cmake -D CPACK_COMPONENTS_ALL=server -B /packages

# The CUDA runtime is linked in and the container runtime brings the driver, so both variants end
# on the plain base.
FROM ${BASE_IMAGE} AS base-cpu

FROM ${BASE_IMAGE} AS base-cuda
# NVIDIA's container toolkit refuses a driver that is older than this needs, 580. Keep it in step
# with CUDA_IMAGE.
ARG REQUIRE_CUDA="cuda>=13.0"
ENV NVIDIA_REQUIRE_CUDA=${REQUIRE_CUDA} NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, without that toolkit.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM base-${VARIANT}
RUN --mount=type=bind,from=build,source=/packages,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends /packages/moed_*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin moed \
    && install -d -m 1777 /run/moed
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 50051 9464
# The start period is for loading a large model, and ends at the first success.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["moectl", "health", "--server=unix:/run/moed/moed.sock", "--timeout=3"]
# Flags after the image's name are added to these, and override them. They must include
# --tls-cert, --tls-key and --token-file, or --insecure. The server says so otherwise.
ENTRYPOINT ["moed", "--listen=0.0.0.0:50051,unix:/run/moed/moed.sock"]
