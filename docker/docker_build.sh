#!/usr/bin/env bash
set -euo pipefail

usage="Usage: docker_build.sh -t cpu|gpu|rocm [-f tf2] [-b BASE] [-- DOCKER_OPTION...]
Builds the image tfquant:cpu, tfquant:gpu or tfquant:rocm. -b replaces its base image."

fail() {
    printf '%s\n%s\n' "$1" "$usage" >&2
    exit 2
}

target='' base=''
while getopts :t:f:b:h option; do
    case $option in
        t) target=$OPTARG ;;
        f) [[ $OPTARG == tf2 ]] || fail "The only framework is tf2, not '$OPTARG'." ;; # as in Vitis AI's script
        b) base=$OPTARG ;;
        h) echo "$usage" && exit ;;
        :) fail "-$OPTARG needs a value." ;;
        *) fail "Unknown option. Options for docker go after --." ;;
    esac
done
shift $((OPTIND - 1))

case $target in
    cpu | gpu) base=${base:-python:3.11-slim-bookworm} ;;
    rocm) base=${base:-rocm/tensorflow:rocm7.2.1-py3.12-tf2.20-dev} ;;
    '') fail "Choose a target with -t." ;;
    *) fail "Unknown target '$target'." ;;
esac

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
exec docker build --file "$root/docker/Dockerfile" --tag "tfquant:$target" \
    --build-arg "TARGET=$target" --build-arg "BASE=$base" "$@" "$root"
