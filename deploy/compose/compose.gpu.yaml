# On top of compose.yaml: this machine's GPUs. Needs the NVIDIA Container Toolkit.
services:
  accelscope:
    command: [run]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, utility]
