# shellcheck shell=bash
# What the testbed scripts share. Each defines install, up, exports, check and down, then calls dispatch.

# Keep it absolute, short, without spaces, and reachable by other users.
TESTBED_DIR=${TESTBED_DIR:-${TMPDIR:-/tmp}/towline-testbed}

apt_install() ( # without starting the packages' services
  dpkg -s "$@" &>/dev/null && exit
  policy=/usr/sbin/policy-rc.d
  [ -e $policy ] || { trap 'rm $policy' EXIT; printf '#!/bin/sh\nexit 101\n' >$policy; chmod +x $policy; }
  apt-get -qq -o DPkg::Lock::Timeout=600 update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends "$@"
)

dispatch() {
  case ${1:-} in
    install | up | down | check) "$1" ;;
    env) exports ;;
    *) echo "usage: $0 install|up|env|check|down" >&2; exit 2 ;;
  esac
}
