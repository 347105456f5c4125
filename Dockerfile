# docker build --target server|broker|builder|agent . See docs/shipping.md.
#
# Each image has its layers in the order in which they change least: Debian, the dependencies,
# Edgefleet, the SBOM. The compiler, uv and Syft stay in stages of their own, out of the images.
#
# Debian keeps only the newest build of a package, so a pin would break at its next security update.
# hadolint global ignore=DL3008

FROM anchore/syft:v1.44.0 AS syft
COPY deploy/image/syft.yaml /


FROM debian:12.15-slim AS base
RUN groupadd --gid 10001 edgefleet \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /data edgefleet \
    && install -d -o 10001 -g 10001 /data
WORKDIR /data


FROM base AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv --without-pip /opt/edgefleet
ENV PATH=/opt/edgefleet/bin:$PATH PYTHONUNBUFFERED=1


FROM python AS tools
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev python3-pip \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /tools
COPY constraints.txt pyproject.toml deploy/image/install.sh ./
RUN pip3 install --no-cache-dir --target . --constraint constraints.txt uv


FROM tools AS wheel
COPY deploy/image/build-constraints.txt ./
COPY . /source
RUN bin/uv build --no-cache --wheel --build-constraints build-constraints.txt --out-dir /wheel /source


FROM base AS broker
RUN apt-get update \
    && apt-get install -y --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/*
COPY deploy/image/broker.sh /usr/local/bin/edgefleet-broker
RUN --mount=from=syft,target=/syft /syft/syft --config /syft/syft.yaml --source-name edgefleet-broker dir:/
USER 10001:10001
EXPOSE 8883
HEALTHCHECK --start-period=1m CMD ["bash", "-c", ": </dev/tcp/127.0.0.1/8883"]
ENTRYPOINT ["edgefleet-broker"]
CMD ["/data/fleet"]


FROM python AS builder
# The builder gives onnx2tf and each framework an environment of its own, when a build first needs it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /cache
RUN --mount=from=tools,source=/tools,target=/tools /tools/install.sh extras builder,mlflow,ray
RUN --mount=from=tools,source=/tools,target=/tools --mount=from=wheel,source=/wheel,target=/wheel \
    /tools/install.sh wheel /wheel/*.whl
RUN --mount=from=syft,target=/syft /syft/syft --config /syft/syft.yaml --source-name edgefleet-builder dir:/
# Any user can write there, because `--user` is how a build comes to own its output.
ENV HOME=/cache EDGEFLEET_CACHE=/cache
USER 10001:10001
ENTRYPOINT ["edgefleet"]
CMD ["build", "--help"]


FROM python AS agent
ARG AGENT_EXTRAS=onnxruntime
RUN --mount=from=tools,source=/tools,target=/tools /tools/install.sh extras "$AGENT_EXTRAS"
RUN --mount=from=tools,source=/tools,target=/tools --mount=from=wheel,source=/wheel,target=/wheel \
    /tools/install.sh wheel /wheel/*.whl
RUN --mount=from=syft,target=/syft /syft/syft --config /syft/syft.yaml --source-name edgefleet-agent dir:/
ENV EDGEFLEET_AGENT_STATE=/data/agent EDGEFLEET_AGENT_PORT=8500
USER 10001:10001
VOLUME /data
EXPOSE 8500
HEALTHCHECK --start-period=1m CMD ["python", "-c", "import http.client as h, os; \
c = h.HTTPConnection('127.0.0.1', os.environ['EDGEFLEET_AGENT_PORT']); \
c.request('GET', '/v2/health/live'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["edgefleet-agent"]
CMD ["run"]


FROM python AS server
# With Mosquitto in it, this image is also a whole server by itself.
RUN apt-get update \
    && apt-get install -y --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=tools,source=/tools,target=/tools /tools/install.sh extras server,otel,postgres,s3
RUN --mount=from=tools,source=/tools,target=/tools --mount=from=wheel,source=/wheel,target=/wheel \
    /tools/install.sh wheel /wheel/*.whl
RUN --mount=from=syft,target=/syft /syft/syft --config /syft/syft.yaml --source-name edgefleet-server dir:/
ENV EDGEFLEET_CA=/data/fleet/tls/ca.pem
USER 10001:10001
VOLUME /data
EXPOSE 8400 8401 8883
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import http.client as h, os, ssl; \
c = h.HTTPSConnection('localhost', 8400, context=ssl.create_default_context(cafile=os.environ['EDGEFLEET_CA'])); \
c.request('GET', '/livez'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["edgefleet"]
CMD ["server", "--data=/data/fleet", "--bind=0.0.0.0"]
