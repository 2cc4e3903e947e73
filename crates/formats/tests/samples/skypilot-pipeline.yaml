name: pipeline
execution: serial
---
name: prepare
run: ./prepare.sh
---
name: train
resources:
  accelerators: nvidia:40GB+:2
run: python train.py
