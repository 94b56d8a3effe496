# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t grouphead:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t grouphead:cuda .
# The dependencies have a layer of their own, so a change of source rebuilds only the last ones.

ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS requirements
WORKDIR /source
COPY pyproject.toml deploy/image/requirements.py ./
# cuda12 needs driver 525, and cuda13 driver 580.
ARG CUDA_EXTRA=cuda12
RUN python requirements.py > cpu.txt && python requirements.py "${CUDA_EXTRA}" > cuda.txt

# The wheel is copied, since with `RUN --mount` podman 4.3 keeps a cached layer of older source.
FROM ${BASE} AS wheel
RUN pip install --no-cache-dir "hatchling>=1.27"
WORKDIR /source
COPY pyproject.toml README.md ./
COPY configs/digits configs/digits
COPY proto proto
COPY service service
COPY worker worker
RUN hatchling build --target wheel --directory /wheel

FROM ${BASE} AS base
# oneDNN needs libgomp1. Without the last three, NCCL and MPI cannot use InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        libgomp1 openssl ibverbs-providers libibverbs1 librdmacm1 \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
# Python's image has no bytecode for the standard library, and our user cannot write any.
RUN python -m compileall -q -x '/(site-packages|idlelib|lib2to3|tkinter|turtledemo|test)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# A new volume takes the owner and mode of the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home grouphead \
    && install --directory --owner grouphead --group grouphead --mode 700 \
        /var/lib/grouphead/state /var/lib/grouphead/work /var/lib/grouphead/key \
        /var/lib/grouphead/trust /var/lib/grouphead/enrolment
COPY deploy/image/install-dependencies /usr/local/share/grouphead/
WORKDIR /home/grouphead
ENTRYPOINT ["grouphead"]
CMD ["--help"]

# CUDA's libraries come as wheels, and the driver from the host, so it needs no CUDA base image.
FROM base AS cuda
COPY --from=requirements /source/cuda.txt /usr/local/share/grouphead/requirements.txt
RUN cd /usr/local/share/grouphead && sh install-dependencies requirements.txt
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Google's device plugin mounts the driver there, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:}${LD_LIBRARY_PATH}
COPY --chmod=755 deploy/bin/ /usr/local/bin/
COPY --from=wheel /wheel/ /usr/local/share/grouphead/
ARG PACKAGES=""
RUN pip install --no-cache-dir /usr/local/share/grouphead/*.whl ${PACKAGES}
USER 10001:10001

FROM base AS cpu
COPY --from=requirements /source/cpu.txt /usr/local/share/grouphead/requirements.txt
RUN cd /usr/local/share/grouphead && sh install-dependencies requirements.txt
COPY --chmod=755 deploy/bin/ /usr/local/bin/
COPY --from=wheel /wheel/ /usr/local/share/grouphead/
ARG PACKAGES=""
RUN pip install --no-cache-dir /usr/local/share/grouphead/*.whl ${PACKAGES}
USER 10001:10001
