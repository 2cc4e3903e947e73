resources:
  ports: 8000
service:
  load_balancing_policy: least_load
  readiness_probe: {path: /health, initial_delay_seconds: 3600}
  replica_policy: {min_replicas: 1, max_replicas: 3, target_qps_per_replica: 2.5}
run: python serve.py
