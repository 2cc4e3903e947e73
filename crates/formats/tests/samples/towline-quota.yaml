kind: quota
project: vision
gpus: 8
cpus: 128
memory: 1Ti
