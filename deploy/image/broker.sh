#!/bin/bash
# edgefleet-broker DIR: runs Mosquitto on the files that the server writes in DIR/broker and DIR/tls.
#
# The server cannot signal a broker in another container, so this does what it does for its own.
# New access rules, which carry revocations, are reloaded. New certificates need a restart, which
# also ends the connections that were made under the old ones.
set -u
OPEN_FILES=${OPEN_FILES:-65536}
broker=

trap '[[ $broker ]] && kill "$broker"; wait; exit 0' TERM INT

pause() { sleep 1 & wait $!; }
setup() { cksum mosquitto.conf ../tls/ca.pem ../tls/server.pem; }
rules() { cksum acl; }

if ! ulimit -Sn "$OPEN_FILES" 2>/dev/null; then
    ulimit -Sn hard
    echo "Only $(ulimit -Sn) files may be open, and each device takes one. Raise the limit." >&2
fi

written() { { cd "$1/broker" && setup && rules; } &>/dev/null; }
written "$1" || echo "Waiting for the server to write $1/broker and $1/tls." >&2
until written "$1"; do pause; done

while true; do
    started_with=$(setup) loaded=$(rules) reminder=0
    mosquitto -c mosquitto.conf &
    broker=$!
    while pause; [[ $(setup) == "$started_with" ]]; do
        if ! kill -0 "$broker" 2>/dev/null; then
            echo "Mosquitto stopped." >&2
            exit 1
        fi
        if current=$(rules) && [[ $current != "$loaded" ]]; then
            loaded=$current reminder=10
            kill -HUP "$broker"
        elif ((--reminder == 0)); then # Mosquitto forgets a signal that comes while it reloads.
            kill -HUP "$broker"
        fi
    done
    echo "Restarting Mosquitto, because its certificates or configuration changed." >&2
    kill -KILL "$broker" # It holds nothing that matters.
    wait "$broker" 2>/dev/null
done
