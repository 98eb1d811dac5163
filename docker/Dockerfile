# Build from the repository's root: docker build -f docker/Dockerfile -t governance .
FROM python:3.15-slim-trixie AS build
WORKDIR /source
RUN python -m venv /opt/governance
COPY requirements.lock ./
RUN /opt/governance/bin/pip install --no-cache-dir -r requirements.lock
COPY pyproject.toml README.md ./
COPY governance governance
COPY templates templates
COPY config config
RUN /opt/governance/bin/pip install --no-cache-dir --no-deps .

FROM python:3.15-slim-trixie
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0 fonts-dejavu-core tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp governance \
    && install -d -o governance -g governance -m 700 /var/lib/governance
COPY --from=build /opt/governance /opt/governance
ENV PATH=/opt/governance/bin:$PATH GOVERNANCE_HOME=/var/lib/governance
USER 10001:10001
WORKDIR /var/lib/governance
VOLUME /var/lib/governance
ENTRYPOINT ["governance"]
CMD ["daemon"]
