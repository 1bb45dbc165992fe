# Build from the top of the gluondist checkout:
#
#     docker build -f examples/distributed_training/deploy/Dockerfile -t gluondist:cpu .
#     docker build -f examples/distributed_training/deploy/Dockerfile -t gluondist:cu117 \
#       --build-arg MXNET=cu117 .
#
# The GPU build takes CUDA from NVIDIA's wheels, so it needs no CUDA base image.

FROM --platform=linux/amd64 python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 libquadmath0 \
    && rm -rf /var/lib/apt/lists/*

ARG MXNET=cpu
COPY pyproject.toml README.md LICENSE /opt/gluondist/
COPY src /opt/gluondist/src
COPY examples /opt/gluondist/examples
RUN pip install --no-cache-dir "/opt/gluondist[${MXNET}]"

# For the host's driver: what NVIDIA's runtime should mount, and where some clusters put it.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
RUN gluondist examples .

CMD ["gluondist", "launch", "cifar10_dist.py"]
