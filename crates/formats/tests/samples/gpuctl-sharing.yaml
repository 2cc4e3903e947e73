kind: pool
pool: {name: fast}
nodes:
  gpu-1: {gpuType: A100}
---
kind: quota
quota: {name: teams}
default: {gpu: 1}
namespace:
  vision: {cpu: 64, memory: 256Gi, gpu: 8}
