# Needs PyTorch on the target's nodes: towline run examples/ddp/two-nodes.yaml --target hpc
# On GPUs, add --gpus 8.
name: ddp
description: Fits a small network across two nodes
runtime: torchrun
run: train.py --steps "$STEPS"
env:
  STEPS: 6000
resources:
  nodes: 2
retries: 2
limits:
  idle_timeout: 5m
