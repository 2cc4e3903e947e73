name: tune
num_nodes: 2
workdir: .
resources:
  infra: aws/us-east-1
  accelerators: {H100: 8}
  cpus: 4+
  memory: 4x
  use_spot: true
  max_hourly_cost: 30.10
  network_tier: best
  image_id: docker:lab/train:1
  job_recovery: {max_restarts_on_errors: 2}
  any_of:
    - zone: us-west-2a
    - instance_type: p5.48xlarge
envs: {BUCKET: lab, DEBUG: false}
secrets: {HF_TOKEN: null}
file_mounts:
  /sets: s3://$BUCKET/sets
  /out:
    name: results
    store: gcs
    mode: MOUNT
setup: pip install torch
run: |
  python train.py \
    --rank $SKYPILOT_NODE_RANK
