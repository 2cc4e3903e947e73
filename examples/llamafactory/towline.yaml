# LlamaFactory with DeepSpeed ZeRO-2 on one node. A retry goes on from its last checkpoint.
name: sft
image: hiyouga/llamafactory:0.9.4
runtime: torchrun
run: -m llamafactory.launcher sft.yaml deepspeed=zero2.json output_dir="$TOWLINE_CHECKPOINT_DIR"
setup: cp -r /app/data .
resources: {gpus: 8}
retries: 2
