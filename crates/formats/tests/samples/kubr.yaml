type: torchrun
backend: Volcano
experiment: {name: demo, namespace: ml, job_retries: 1, worker_max_retries: 2}
init_container: {image: "busybox:1", entrypoint: sleep 1}
container:
  image: lab/train:1
  entrypoint: |
    train.py \
      --note 'two words' --key $(HF_TOKEN)
  env: [{name: LEVEL, value: 1}]
  secrets: [{env: HF_TOKEN, secret_name: hub, secret_key: token}]
resources: {nodes: 2, gpu: 8, cpu: 4, memory: 1.5, ib: auto}
data:
  volumes:
    - name: sets
      type: hostPath
      mount_path: /mnt/sets:/data
