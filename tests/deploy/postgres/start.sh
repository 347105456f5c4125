#!/bin/bash
set -eu
if [[ ! -e $PGDATA/PG_VERSION ]]; then
    echo "$POSTGRES_PASSWORD" >/tmp/password
    initdb --username "$POSTGRES_USER" --pwfile /tmp/password --encoding UTF8
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
    echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
fi
exec "$@"
