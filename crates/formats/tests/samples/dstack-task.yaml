type: task
name: tune
nodes: 2
python: 3.12
env: [LR=3e-4, HF_TOKEN, "KEY=${{ secrets.KEY }}"]
repos: [.]
commands:
  - pip install torch
  - python train.py ${{ run.args }}
resources:
  gpu: nvidia:A100:80GB:2..4
  cpu: x86:4..
  memory: 64GB..
  disk: {size: 1TB}
backends: [aws]
spot_policy: spot
max_price: 30.10
max_duration: 1w
stop_duration: off
stop_criteria: master-done
retry:
  on_events: [error]
