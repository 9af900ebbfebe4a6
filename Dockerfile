# docker build --target cpu -t plait:cpu .
# docker build --target cuda -t plait:cuda .
# BASE is any Debian or Ubuntu with Python 3.11 or newer in its archive. torch's wheels bring CUDA's libraries.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
# The C kernels and Triton's launcher are compiled for the host at the first start.
# The base image's release decides these versions, and a pinned one would leave the archive with its next security fix.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --home-dir /data --create-home --skel /dev/null plait \
    && python3 -m venv /opt/plait
# The lock has every package but torch and what comes with its build. `make lock` writes it.
RUN --mount=type=bind,source=deploy/lock,target=/lock \
    /opt/plait/bin/pip install --no-cache-dir --require-hashes --no-deps --requirement /lock/requirements.txt
ENV PATH=/opt/plait/bin:$PATH \
    HOME=/data \
    HF_HOME=/data \
    XDG_CACHE_HOME=/data/cache \
    TRITON_CACHE_DIR=/data/cache/triton \
    DEFAULT_HOSTNAME=0.0.0.0 \
    PORT=80
EXPOSE 80
# The first start downloads the model.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python3", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "plait", "serve"]

FROM system AS cuda
ARG TORCH=2.13.0
# CUDA 13 needs driver 580 or newer. The index that ends in cu126 serves older drivers.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu130
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX}" "torch==${TORCH}"
# flash-attn's compiler is built for CUDA 12 unless an extra asks for 13, so torch's own CUDA decides.
# Plait needs only mamba-ssm's Triton ops. Its other needs conflict with flash-attn's.
RUN --mount=type=bind,target=/source \
    extra="$(python3 -c 'import torch; print({"12": "", "13": "[cu13]"}[torch.version.cuda[:2]])')" \
    && pip install --no-cache-dir --constraint /source/deploy/lock/cuda.txt \
    "flash-attn-4${extra}" "torch==${TORCH}" einops ninja wheel \
    && MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
    pip install --no-cache-dir --no-deps --no-build-isolation "mamba-ssm==2.3.2.*" /source
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
VOLUME /data

FROM system AS cpu
ARG TORCH=2.13.0
# PyPI's torch for Linux is the CUDA build, which is several gigabytes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX}" "torch==${TORCH}"
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --no-deps --no-build-isolation /source
USER 1000:1000
VOLUME /data
