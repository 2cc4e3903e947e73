# The same with ZeRO-3 on two nodes.
name: sft
image: hiyouga/llamafactory:0.9.4
runtime: torchrun
run: -m llamafactory.launcher sft.yaml deepspeed=zero3.json output_dir="$TOWLINE_CHECKPOINT_DIR"
setup: cp -r /app/data .
resources: {nodes: 2, gpus: 8, ib: auto}
retries: 2
