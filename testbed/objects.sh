#!/usr/bin/env bash
# Object stores on loopback, each with the bucket `outputs`: moto for S3, and Microsoft's Azurite for Azure Blob.
set -euo pipefail
# shellcheck source=testbed/common.sh
. "$(dirname "$0")/common.sh"
P=$TESTBED_DIR/objects # what is installed; `down` keeps it
D=$P/run
S3=http://127.0.0.1:${TESTBED_S3_PORT:-25000}
AZURE=http://127.0.0.1:${TESTBED_AZURE_PORT:-25010}/testbed
KEY=$(printf %s not-a-real-key | base64)

install() {
  [ ! -e "$P/installed" ] || return 0
  rm -rf "$P"
  micromamba create -qy -p "$P/base" -c conda-forge python=3.12 uv nodejs=22
  "$P/base/bin/uv" pip install -q --python "$P/base/bin/python" 'moto[server]==5.*' azure-storage-blob
  PATH=$P/base/bin:$PATH npm install --silent --prefix "$P" azurite@3
  touch "$P/installed"
}

start() { alive "$1" || { setsid "${@:2}" </dev/null >"$D/$1.log" 2>&1 & echo $! >"$D/$1.pid"; }; }
stop() { if alive "$1"; then kill -KILL "$(<"$D/$1.pid")"; await gone "$1"; fi; }

up() {
  install
  mkdir -p "$D"
  export AWS_EC2_METADATA_DISABLED=true AZURITE_ACCOUNTS=testbed:$KEY
  start moto "$P/base/bin/moto_server" -H 127.0.0.1 -p "${S3##*:}"
  start azurite "$P/base/bin/node" "$P/node_modules/.bin/azurite-blob" --blobHost 127.0.0.1 \
    --blobPort "${TESTBED_AZURE_PORT:-25010}" --location "$D" --disableTelemetry --skipApiVersionCheck --silent
  await curl -fsS --noproxy '*' -X PUT "$S3/outputs"
  await env NO_PROXY=127.0.0.1 "$P/base/bin/python" -c "from azure.storage.blob import ContainerClient
bucket = ContainerClient('$AZURE', 'outputs', {'account_name': 'testbed', 'account_key': '$KEY'}, retry_total=0)
bucket.exists() or bucket.create_container()"
}

down() { stop moto; stop azurite; rm -rf "$D"; }
exports() { printf 'export %q\n' "TESTBED_S3_URL=$S3" "TESTBED_AZURE_URL=$AZURE" "TESTBED_AZURE_KEY=$KEY" \
  "TESTBED_MOTO=$P/base/bin/moto_server"; }
check() { curl -fsS --noproxy '*' "$S3/outputs" >/dev/null && alive azurite && echo "objects: ok"; }

dispatch "$@"
