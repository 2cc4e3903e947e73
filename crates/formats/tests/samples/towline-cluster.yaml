kind: target
name: hpc
type: slurm
host: login.example.com
folder: /shared/towline
network: 10.0.0.0/24
env: {NCCL_DEBUG: WARN}
slurm:
  partition: gpu
  groups: {"gpu:rack1": "node[01-08]"}
