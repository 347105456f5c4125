#!/bin/sh
# Installs into an image's environment, in two steps so that each can be a layer:
#   install.sh extras NAME,NAME   the pinned dependencies of those extras, from wheels alone
#   install.sh wheel FILE         Edgefleet itself
set -eu
cd "$(dirname "$0")"
export VIRTUAL_ENV=/opt/edgefleet UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1

case $1 in
extras)
    bin/uv pip install --only-binary :all: --constraints constraints.txt \
        --requirements pyproject.toml ${2:+--extra "$2"}
    ;;
wheel)
    bin/uv pip install --no-deps "$2"
    bin/uv pip check
    ;;
*) exit 2 ;;
esac
