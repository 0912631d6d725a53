# Build from the repository's root: docker build -f docker/Dockerfile -t stallscope .
FROM python:3.12-slim AS build
RUN command -v gcc || { apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev; }
# The probe's folder then also has the compiled hot path for Arm.
RUN command -v aarch64-linux-gnu-gcc || apt-get install -y --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross \
    || echo "WARNING: no compiler for Arm could be installed, so the probe takes its slower Python path there."
COPY . /source
RUN python -m venv /opt/stallscope && STALLSCOPE_COMPILERS=$(command -v aarch64-linux-gnu-gcc || true) \
    /opt/stallscope/bin/pip install --no-cache-dir --constraint /source/requirements.lock '/source[buckets]'
# `install-probe` copies these two files into the probe's folder.
RUN install -D -m 644 -t /opt/stallscope/share/stallscope-probe /source/docker/ld.so.preload \
    && gcc -shared -fPIC -O2 -Wall /source/docker/preload.c -o /opt/stallscope/share/stallscope-probe/preload.so

FROM python:3.12-slim AS base
COPY --from=build /opt/stallscope /opt/stallscope
# A new volume takes these modes, so any UID can write to it.
RUN install -d -m 1777 /run/stallscope /var/lib/stallscope /opt/stallscope-probe
ENV PATH=/opt/stallscope/bin:$PATH STALLSCOPE_DIR=/run/stallscope STALLSCOPE_STATE_DIR=/var/lib/stallscope
ENTRYPOINT ["stallscope"]

FROM base AS demo
RUN pip install --no-cache-dir uv && uv pip install --no-cache --python /opt/stallscope --torch-backend cpu torch numpy
USER 65532:65532
CMD ["demo", "--stay"]

FROM base AS sidecar
USER 65532:65532
EXPOSE 9828
HEALTHCHECK --interval=30s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9828/health', timeout=5)"]
CMD ["serve", "--host", "0.0.0.0"]
