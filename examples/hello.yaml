# Needs nothing but a shell: towline run examples/hello.yaml
description: Says where it runs, then counts to five
env:
  GREETING: Hello
run: |
  echo "$GREETING from $TOWLINE_RUN_NAME on $(uname -n)"
  for step in 1 2 3 4 5; do
    echo "step $step"
    sleep 0.2
  done
limits:
  max_duration: 1m
