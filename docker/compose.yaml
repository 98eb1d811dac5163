# Needs OWNER_PASSWORD and APP_PASSWORD in .env beside this file. See docs/deployment.md.
name: governance

x-governance: &governance
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment:
    GOVERNANCE_DATABASE_URL: postgresql://governance_app:${APP_PASSWORD:?make one with openssl rand -hex 24}@db:5432/governance
  volumes:
    - workspace:/var/lib/governance
  depends_on:
    init:
      condition: service_completed_successfully
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  # A core dump would hold patient data and secrets.
  ulimits:
    core: 0
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &logging
    driver: local

services:
  db:
    image: postgres:17
    environment:
      POSTGRES_DB: governance
      POSTGRES_USER: owner
      POSTGRES_PASSWORD: ${OWNER_PASSWORD:?make one with openssl rand -hex 24}
      APP_PASSWORD: ${APP_PASSWORD:?make one with openssl rand -hex 24}
    volumes:
      - database:/var/lib/postgresql/data
      - ./app-role.sql:/docker-entrypoint-initdb.d/app-role.sql:ro
    healthcheck:
      # Over TCP, which the server does not offer until it has been set up.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, owner, -d, governance]
      interval: 5s
      retries: 24
    restart: unless-stopped
    logging: *logging

  # The only service that connects as the database's owner.
  init:
    <<: *governance
    entrypoint: [sh, -c, 'test -e "$$GOVERNANCE_HOME/checkpoint" || governance init']
    environment:
      GOVERNANCE_DATABASE_URL: postgresql://owner:${OWNER_PASSWORD:?make one with openssl rand -hex 24}@db:5432/governance
    depends_on:
      db:
        condition: service_healthy
    restart: "no"

  daemon:
    <<: *governance
    command: [daemon]
    # The URLs of sources and receivers.
    env_file:
      - path: daemon.env
        required: false
    healthcheck:
      test: [CMD, governance, health]
      interval: 1m
      timeout: 30s
      start_period: 30s
    stop_grace_period: 5m

  console:
    <<: *governance
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz', timeout=10)"]
      interval: 30s
      timeout: 15s
      start_period: 30s

volumes:
  workspace:
  database:
