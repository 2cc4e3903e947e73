name: Train the model
secrets: [HF_TOKEN]
working_directory: model
environment:
  python: {install_roar: true}
fetch: ./get.sh
train:
  command: |
    python train.py \
      --epochs 3
  trace: run
  glaas_creds: false
