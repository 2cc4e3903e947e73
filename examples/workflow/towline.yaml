# Prepares data here, trains on Slurm, and evaluates on Kubernetes. It needs one target of each type.
name: fit-a-line
kind: workflow
env: {POINTS: 200}
stages:
  prepare:
    run: awk -v n="$POINTS" -f prepare.awk >"$TOWLINE_OUTPUT_DIR/points.txt"
  train:
    needs: [prepare]
    target: slurm
    run: awk -f train.awk "$TOWLINE_INPUTS_DIR/prepare/points.txt" >model.txt
    outputs: [model.txt]
  evaluate:
    needs: [prepare, train]
    target: kubernetes
    image: busybox
    run: awk -f evaluate.awk "$TOWLINE_INPUTS_DIR/train/model.txt" "$TOWLINE_INPUTS_DIR/prepare/points.txt" | tee score.txt
    outputs: [score.txt]
