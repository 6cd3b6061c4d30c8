FROM python:3.11-slim-bookworm

# Which build of torch to take from PyTorch's index: cpu, or a CUDA release such as cu130.
ARG TORCH=cpu

# Health checks use curl, and numba's threads libgomp. Triton compiles a launcher for each GPU kernel when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl libgomp1 $([ "$TORCH" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# The dependencies come before the source, so that a change of code rebuilds only the last layers.
# Only torch itself comes from PyTorch's index, which lacks the pinned versions of its dependencies.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *p['optional-dependencies']['sip'], sep='\n')" > requirements.txt \
    && pip install --constraint constraints.txt --no-deps --index-url "https://download.pytorch.org/whl/$TORCH" torch \
    && pip install --constraint constraints.txt --requirement requirements.txt

COPY README.md ./
COPY gateway gateway
RUN pip install --no-deps . && useradd --create-home --uid 10001 gateway

USER 10001
WORKDIR /home/gateway
# Models, compiled kernels and custom voices go here. A new volume takes its owner from this folder.
RUN mkdir .cache
VOLUME /home/gateway/.cache
ENV GATEWAY_DATA_DIR=/home/gateway/.cache/data \
    NUMBA_CACHE_DIR=/home/gateway/.cache/numba \
    TRITON_CACHE_DIR=/home/gateway/.cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/home/gateway/.cache/inductor \
    CUDA_CACHE_PATH=/home/gateway/.cache/cuda \
    PYTHONUNBUFFERED=1

EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD curl --fail --silent http://127.0.0.1:8000/health
ENTRYPOINT ["omni-gateway"]
CMD ["serve", "--host", "0.0.0.0"]
