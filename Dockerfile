# Two images: --target cuda, the default, and --target cpu. docs/kubernetes.md has the commands.
# They set no host, key or secret, so a container listens only on its own loopback until it is given them.
FROM python:3.11-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --create-home ekiden

FROM base AS wheel
WORKDIR /src
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM base AS cpu
# PyTorch's CPU index, as PyPI has only the CUDA build.
ARG PIP_EXTRA_INDEX_URL
ARG TORCH_VERSION=2.13.0
# Unlike the CUDA build, this one does not fix Triton's version, on which workers must agree.
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}+cpu" "triton==3.6.0"
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=source=requirements.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock /wheel/*.whl
USER 10001:10001
ENTRYPOINT ["ekiden"]

FROM base AS cuda
# Triton compiles its launchers at run time, RDMA NICs need drivers, and NIXL's libfabric plugin hwloc. CUDA comes with torch.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "gcc=4:12.*" "libc6-dev=2.36-*" "ibverbs-providers=44.*" \
       "libhwloc15=2.9.*" \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_VERSION=2.11.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}"
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=source=requirements.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock /wheel/*.whl
# NIXL's wheel has a renamed libibverbs that drives only mlx5. The system's drivers would not serve it even from its own
# /usr/lib64/libibverbs, as they register with the system's library. So its copies become links to the system's.
RUN for copy in /usr/local/lib/python3.11/site-packages/nixl_cu*.libs/libibverbs-* \
                /usr/local/lib/python3.11/site-packages/nixl_cu*.libs/libmlx5-*; do \
      name="${copy##*/}" && system="/usr/lib/$(gcc -print-multiarch)/${name%%-*}.so.1" \
      && test -e "$copy" && test -e "$system" && ln --symbolic --force "$system" "$copy" || exit 1; \
    done
# Some clouds mount the GPU's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
ENTRYPOINT ["ekiden"]
