# towline apply --wait -f examples/services/notebook.yaml
kind: notebook
name: lab
image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
setup: |
  pip install -q --user jupyterlab
  export PATH=$HOME/.local/bin:$PATH
resources: {gpus: 1}
limits: {idle_timeout: 2h}
