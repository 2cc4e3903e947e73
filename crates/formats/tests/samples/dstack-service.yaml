type: service
image: lab/serve:1
registry_auth: {username: ada, password: "${{ env.TOKEN }}"}
commands: [python serve.py]
port: 80:8000
replicas: 1..4
scaling: {metric: rps, target: 10, scale_down_delay: 5m}
probes:
  - type: http
    url: /health
    method: get
model: {name: chat, format: tgi}
volumes: [/mnt/cache:/cache]
auth: false
