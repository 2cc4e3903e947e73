kind: inference
name: chat
run: python serve.py --port $PORT
service:
  port: 8000
  protocol: http
  auth: false
  health_check: /health
  check_every: 5s
  replicas:
    min: 0
    max: 4
    requests_per_replica: 8
    scale_down_after: 10m
