kind: inference
version: v0.1
job:
  name: chat
  namespace: ml
  priority: high
environment:
  image: lab/serve:1
  command: [python, serve.py]
  args: [--root=$(ROOT)]
  env:
    - name: ROOT
      value: /data
service: {replicas: 2, port: 8000, healthCheck: /health}
resources: {pool: fast, gpu: 2, gpuType: a10-24g, cpu: 8000m, memory: 32Gi}
storage:
  workdirs:
    - path: /data
