kind: target
name: burst
type: aws
artifact_store: s3://lab/towline
engine: docker
approval: always
cloud:
  region: us-east-1
  max_instances: 2
  keep_warm: 5m
  disk: 200GB
  instance_type: g5.xlarge
  price: 1.25
  runtime: shell
  auto_terminate: true
