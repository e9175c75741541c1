# The DaemonSet's image: urnic's, with the device plugin.
ARG URNIC_IMAGE=urnic
FROM ${URNIC_IMAGE}
RUN apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-grpcio && \
    apt-get clean && rm -rf /var/lib/apt/lists/*
COPY device_plugin.py /opt/urnic/
