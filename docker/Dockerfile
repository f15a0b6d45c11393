# From the repository's root:  docker build -f docker/Dockerfile -t streampack-worker .
# The default target is the data worker, which has no torch. `--target trainer` adds it.

# Any image with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ARG EXTRAS="serve s3"
ARG PIP_CERT
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml docker/requirements.py ./
RUN python3 -m venv /opt/venv \
 && python requirements.py $EXTRAS > requirements.txt \
 && pip install -r requirements.txt
COPY . .
# A generic CPU makes the kernels valid on any node, not only on the builder's kind.
# Pillow only writes the pictures that the kernels are warmed with, and stays out of the image.
RUN pip install --no-deps . \
 && pip install --target /src/pillow pillow \
 && NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/opt/streampack/kernels \
    PYTHONPATH=/src/pillow python docker/warm_kernels.py \
 && cp docker/start.sh docker/healthcheck.py /opt/streampack/ \
 && chmod -R a+rX /opt/streampack

FROM build AS build-trainer
ARG TORCH=torch
ARG PIP_CERT
ARG PIP_FIND_LINKS
RUN pip install "$TORCH" tensordict webdataset && pip check

FROM ${BASE} AS runtime
# Everything that is ever written lies under /tmp.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    PYTHONDONTWRITEBYTECODE=1 \
    NUMBA_CPU_NAME=generic \
    NUMBA_CACHE_DIR=/tmp/kernels \
    STREAMPACK_CACHE=/tmp/cache
RUN mkdir /data && chown 10001:10001 /data
COPY --from=build /opt/streampack /opt/streampack
USER 10001:10001
ENTRYPOINT ["sh", "/opt/streampack/start.sh"]

FROM runtime AS trainer
COPY --from=build-trainer /opt/venv /opt/venv
COPY docker/train.py /opt/streampack/
CMD ["python", "/opt/streampack/train.py", "/etc/streampack/config.yaml"]

FROM runtime AS worker
COPY --from=build /opt/venv /opt/venv
EXPOSE 8750
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "/opt/streampack/healthcheck.py"]
CMD ["streampack", "serve", "/etc/streampack/config.yaml", "--host", "0.0.0.0"]
