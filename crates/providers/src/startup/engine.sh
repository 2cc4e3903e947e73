# shellcheck shell=sh disable=SC2154
if ! command -v docker; then
  add docker.io
  if command -v nvidia-smi; then
    from=https://nvidia.github.io/libnvidia-container
    curl -fsSL "$from/gpgkey" >/etc/apt/trusted.gpg.d/nvidia.asc
    curl -fsSL "$from/stable/deb/nvidia-container-toolkit.list" >/etc/apt/sources.list.d/nvidia.list
    add nvidia-container-toolkit
    systemctl restart docker
  fi
  usermod -aG docker "$U"
fi
