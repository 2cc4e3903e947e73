kind: workflow
name: pipeline
image: lab/train:1
env: {LR: 3e-4}
resources: {gpus: 1, gpu_type: A100}
limits: {max_cost: 5, grace: 10s}
stages:
  prepare: ./prepare.sh
  train:
    needs: prepare
    priority: low
    git: {url: https://example.com/lab/model.git, ref: main}
    steps:
      fetch: ./get.sh
      fit: [python, train.py]
