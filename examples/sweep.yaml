# Six runs, two at a time: towline run examples/sweep.yaml
sweep:
  LR: [1e-4, 3e-4]
  SEED: 1..3
max_parallel: 2
run: echo "training with lr=$LR and seed=$SEED"
