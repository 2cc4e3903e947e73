# Needs PyTorch in the active environment: towline run examples/ddp/towline.yaml
# On GPUs, add --gpus 2.
name: ddp
description: Fits a small network with two data-parallel workers
runtime: torchrun
workers: 2
run: train.py --steps "$STEPS"
env:
  STEPS: 400
retries: 2
limits:
  idle_timeout: 5m
