{kind: pool, name: training, nodes: [gpu-1, gpu-2], gpu_type: H100}
---
{kind: quota, project: vision, gpus: 8, cpus: 128, memory: 1Ti}
---
{kind: quota, user: ada, gpus: 2}
