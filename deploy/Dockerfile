# Build from the root of the clone: docker build -f deploy/Dockerfile -t kvboost .
FROM python:3.11 AS build
COPY pyproject.toml setup.py MANIFEST.in constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/kvboost && /opt/kvboost/bin/pip install --no-cache-dir \
    --constraint /source/constraints.txt '/source[embeddings,gguf,s3,server,valkey]'

FROM python:3.11-slim
# Triton needs a C compiler at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --home-dir /data kvboost
COPY --from=build /opt/kvboost /opt/kvboost
ENV PATH=/opt/kvboost/bin:$PATH
USER kvboost
# Downloaded models and the disk tier.
VOLUME /data
EXPOSE 8000
# Override this if you give --port or use TLS.
HEALTHCHECK --start-period=10m CMD python -c \
    "import urllib.request as http; http.urlopen('http://127.0.0.1:8000/health', timeout=5)"
# It needs KVBOOST_API_KEYS, or --allow-anonymous.
ENTRYPOINT ["kvboost", "serve", "--host=0.0.0.0", "--disk-cache-dir=/data/kv"]
