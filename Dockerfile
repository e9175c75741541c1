# An image with urnic in /opt/urnic. docs/how-to/containers.md shows how to use it, and how to copy
# that folder into an image of your own.

# urnic needs a C library about as new as the build image's, so that is the oldest supported system.
ARG BUILD_IMAGE=debian:12-slim
ARG BASE_IMAGE=debian:13-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN scripts/build-tarball && mkdir /opt/urnic && \
    tar -xzf build-tarball/urnic-*.tar.gz -C /opt/urnic --strip-components=1 --no-same-owner

FROM ${BASE_IMAGE}
# The DaemonSet needs `ip`. The other packages are stock programs to try.
RUN apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        iproute2 ibverbs-utils rdmacm-utils && \
    apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/urnic /opt/urnic
# Links stay on PATH in a login shell, which resets the variable.
RUN ln -s /opt/urnic/bin/urnic /opt/urnic/bin/urnicd /usr/local/bin
