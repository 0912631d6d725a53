# Build from the repository's root: docker build -f docker/Dockerfile -t stallscope .
FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/stallscope \
    && /opt/stallscope/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source

FROM python:3.12-slim AS base
COPY --from=build /opt/stallscope /opt/stallscope
ENV PATH=/opt/stallscope/bin:$PATH STALLSCOPE_DIR=/run/stallscope STALLSCOPE_STATE_DIR=/var/lib/stallscope
# It stays root, since a container's added capability (SYS_PTRACE) does not reach any other user.
ENTRYPOINT ["stallscope"]

FROM base AS demo
RUN pip install --no-cache-dir uv && uv pip install --no-cache --python /opt/stallscope --torch-backend cpu torch numpy
CMD ["demo", "--stay"]

FROM base AS sidecar
EXPOSE 9828
HEALTHCHECK --interval=30s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9828/health', timeout=5)"]
CMD ["serve", "--host", "0.0.0.0"]
