# One server with Mosquitto and PostgreSQL, on one machine. See docs/shipping.md.
name: edgefleet

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *confined
    image: edgefleet-server:0.2.0
    pull_policy: build # It is in no registry.
    build: { context: ../.., target: server }
    command:
      - server
      - --data=/data/fleet
      - --bind=0.0.0.0
      # Not EDGEFLEET_ADDRESS: `localhost` would keep the listeners inside their containers.
      - --address=server
      - --database=postgresql://fleet@database/fleet
      - --broker=mqtts://broker:8883
      - --device-broker=mqtts://${EDGEFLEET_ADDRESS:?give the name by which devices reach this machine}:8883
      - --device-enrolment=https://${EDGEFLEET_ADDRESS}:8401
    environment:
      PGPASSWORD: ${EDGEFLEET_DATABASE_PASSWORD:?choose one and keep it}
      CREDENTIALS_DIRECTORY: /run/secrets # Where `server` and `backup` find the passphrase.
    secrets: [edgefleet-passphrase]
    ports: ["${EDGEFLEET_API_BIND:-127.0.0.1}:8400:8400", "8401:8401"]
    volumes: ["fleet:/data"]
    tmpfs: [/tmp]
    mem_limit: 2g
    stop_grace_period: 30s
    depends_on:
      database: { condition: service_healthy }

  broker:
    <<: *confined
    image: edgefleet-broker:0.2.0
    pull_policy: build
    build: { context: ../.., target: broker }
    ports: ["8883:8883"]
    # These two folders alone. The signing keys are beside them.
    volumes:
      - { type: volume, source: fleet, target: /data/fleet/broker, read_only: true, volume: { subpath: fleet/broker } }
      - { type: volume, source: fleet, target: /data/fleet/tls, read_only: true, volume: { subpath: fleet/tls } }
    ulimits: { nofile: 65536 }
    mem_limit: 1g
    depends_on:
      server: { condition: service_healthy } # It writes them.

  database:
    <<: *confined
    image: postgres:15.20-bookworm
    user: "999:999"
    environment:
      POSTGRES_USER: fleet
      POSTGRES_PASSWORD: ${EDGEFLEET_DATABASE_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    shm_size: 256m
    mem_limit: 2g
    healthcheck:
      # By TCP, because while the image makes the database it listens on a socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=fleet]
      interval: 5s
      start_period: 1m

secrets:
  # A file, because Docker would store a variable on the same disk as the volumes.
  edgefleet-passphrase:
    file: ${EDGEFLEET_PASSPHRASE_FILE:?give a file with the passphrase, which user 10001 can read}

volumes:
  fleet:
  database:
