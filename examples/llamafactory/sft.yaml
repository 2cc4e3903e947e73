# LlamaFactory's own settings.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
template: qwen
dataset: alpaca_en_demo
stage: sft
do_train: true
finetuning_type: lora
bf16: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-4
num_train_epochs: 3
logging_steps: 5
save_steps: 50
report_to: none
