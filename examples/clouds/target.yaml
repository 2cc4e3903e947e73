# towline apply -f examples/clouds/target.yaml
kind: target
name: burst
type: aws
artifact_store: s3://lab-results/towline
cloud:
  region: us-east-1
  max_instances: 2
  keep_warm: 5m
