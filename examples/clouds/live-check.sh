#!/usr/bin/env bash
# Rents one GPU machine on a real account, runs a job, and sees whether the machine ends its own bill. It spends money.
# Usage: live-check.sh CLOUD [FLAGS FOR `targets create`]
# The key comes from the environment or the cloud's default chain. It uses a home of its own.
set -euo pipefail
cloud=${1:?name a cloud: aws, gcp, azure, runpod, lambda or vast}
shift
TOWLINE_HOME=$(mktemp -d)
export TOWLINE_HOME TOWLINE_TARGET=check
unset TOWLINE_SERVER
cd "$TOWLINE_HOME"
mkdir work
cd work
finish() {
  towline instances terminate --all && towline reconcile && towline cost --by provider && towline server stop &&
    rm -rf "$TOWLINE_HOME" && return
  echo "a machine may be left: run \`TOWLINE_HOME=$TOWLINE_HOME towline instances\`, and look at the cloud's console" >&2
  exit 1
}
trap finish EXIT

towline targets create --name check --type "$cloud" --keep-warm 1h --abandon-after 1m
[ $# = 0 ] || towline targets update check "$@"
towline targets test check
towline run --yes --name check --gpus 1 --max-cost 2 --max-duration 10m --output gpus -- 'nvidia-smi | tee gpus'
towline outputs check --to got
[ -s got/gpus ]
echo "a job ran, and its output came back; now the server stays away for ${AWAY:=300} seconds"

towline server stop
sleep "$AWAY"
for _ in $(seq 30); do
  [ "$(towline instances --json)" != "[]" ] || break
  sleep 2
done
if towline instances --all --json | grep -q '"end_is_estimated": true'; then
  echo "the machine ended its own bill"
else
  echo "the machine did not end its own bill" >&2
  exit 1
fi
