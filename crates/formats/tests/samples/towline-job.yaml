name: tune
kind: training
description: Fine-tune on the café's data
project: vision
target: [hpc, burst]
spill_after: 5m
image: lab/train:1
image_pull: always
start_in: workdir
setup: |
  pip install \
    torch
run: train.py --lr "$LR"
runtime: torchrun
env:
  NOTE: 'a # b'
  HF_HOME: null
secrets: [HF_TOKEN]
wandb: {enabled: true, project: llama}
files: {data/small.csv: s3://lab/small.csv}
resources:
  nodes: 2
  gpus: H100:8
  cpus: 500m
  memory: 1.5Gi
  ib: auto
  spot: true
  labels: {rack: r1}
  regions: [us-east-1]
priority: high
retries: 2
limits: {max_duration: 1h30m, max_cost: 25, max_price: 2.50}
mounts:
  - path: /data
    from: /mnt/sets
    read_only: yes
outputs: [out]
sweep:
  LR: [1e-4, 3e-4]
  SEED: 01..05
max_parallel: 4
slurm:
  partition: gpu
  gres_style: both
  launch: once
  time_limit: 1-02:00:00
  nodelist: gpu[01-04]
lsf: {queue: gpu, hosts: [a, b]}
kubernetes:
  scheduler: volcano
  tolerations:
    - key: gpu
      operator: Exists
      effect: NoSchedule
  secrets: {HF_TOKEN: {name: hub, key: token}}
  init_containers: [{image: busybox, run: [sleep, 1]}]
  pod_patch: {spec: {hostIPC: true, priority: 3}}
runai: {preemptible: true, spec_patch: {security: {runAsUid: 1000}}}
