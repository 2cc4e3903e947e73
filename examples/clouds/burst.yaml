# Runs on this machine if it has a free A100 within five minutes, and otherwise on a rented one.
name: burst
target: [local, burst]
spill_after: 5m
run: nvidia-smi
resources:
  gpus: A100:1
  spot: true
limits:
  max_duration: 1h
  max_price: 10
  max_cost: 5
