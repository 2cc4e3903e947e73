kind: pool
name: training
gpu_type: H100
nodes:
  gpu-1:
  gpu-2: {gpu_type: A100}
